"""Record arithmetic.json: transformers' logits, and what llama.cpp's converter writes but weights.

    PYTHONPATH=tests python -m sources.references.make_arithmetic_fixture

It needs the `convert` extra.
"""

import json
import tempfile
from pathlib import Path
from unittest import mock

from sources.references import arithmetic
from sources.references.make_families_fixture import (
    converted,
    get_model_class,
    output_of,
    torch,
    transformers,
)

from sources.references.gguf_summary import matters, metadata  # isort: skip  # gguf has to be upstream's own


def record(name, scratch):
    folder, file = arithmetic.write(scratch / name, name), scratch / "out.gguf"
    if name in arithmetic.FAMILIES:
        output = output_of(name, folder)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        row = model(torch.tensor([arithmetic.LONG])).logits[0, -1, :8]
        output = [round(value, 4) for value in row.tolist()]
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    with mock.patch.object(get_model_class(architecture), "set_vocab"):
        _, tensors = converted(folder, "F32", file)
    keys = {key: value for key, value in metadata(file).items() if matters(key)}
    shared = [tensor for tensor in tensors if "blk." not in tensor]
    return {"output": output, "metadata": keys, "tensors": shared}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        names = [*arithmetic.DECODERS, *arithmetic.FAMILIES]
        fixture = {name: record(name, Path(folder)) for name in names}
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in fixture.items())
    arithmetic.FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
