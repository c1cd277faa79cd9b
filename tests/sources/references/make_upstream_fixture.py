"""Record what llama.cpp's own converter makes of the test checkpoints, in upstream.json.

    PYTHONPATH=tests python -m sources.references.make_upstream_fixture PYTHON

PYTHON is an interpreter with torch, transformers and sentencepiece, which the converter needs.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download
from sources.references.gguf_summary import KINDS, SMOLLM2, summarize
from sources.references.tiny_checkpoints import RECIPES, write_checkpoint

HERE = Path(__file__).resolve().parent
UPSTREAM = HERE.parents[2] / "vendor" / "llama.cpp" / "upstream"
SPLITTERS = {"llama3": "llama-bpe", "qwen": "qwen2"}

# One process does every conversion, since torch is slow to import. The converter knows published
# tokenizers by a hash, so it has to be told what the tiny ones imitate.
DRIVER = """
import json, sys
import convert_hf_to_gguf
from conversion.base import TextModel

recognize = TextModel.get_vocab_base_pre
for folder, kind, output, splitter in json.load(sys.stdin):
    TextModel.get_vocab_base_pre = (lambda *_: splitter) if splitter else recognize
    sys.argv[1:] = [folder, "--outtype", kind.lower(), "--outfile", output]
    convert_hf_to_gguf.main()
"""


def main(python, scratch):
    smollm2 = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    jobs = {(SMOLLM2, kind): (smollm2, None) for kind in ("F32", "Q8_0")}
    for name, (_, tokenizer, *_) in RECIPES.items():
        folder = str(write_checkpoint(scratch / name, name))
        jobs |= {(name, kind): (folder, SPLITTERS.get(tokenizer)) for kind in KINDS}
    outputs = {job: str(scratch / f"{n}.gguf") for n, job in enumerate(jobs)}
    orders = [(folder, job[1], outputs[job], splitter) for job, (folder, splitter) in jobs.items()]
    subprocess.run(
        [python, "-B", "-c", DRIVER], input=json.dumps(orders).encode(), cwd=UPSTREAM, check=True
    )

    fixture = {}
    for (name, kind), output in outputs.items():
        keys, tensors = summarize(output)
        fixture.setdefault(name, {"metadata": keys})[kind] = tensors
    (HERE / "upstream.json").write_text(json.dumps(fixture, indent=0, sort_keys=True) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
