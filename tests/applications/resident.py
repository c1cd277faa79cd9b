"""A program that sets `pl.inspect` against the growth of its own resident memory.

python resident.py write FOLDER ARCHITECTURE...
python resident.py measure MODEL KEYWORDS_AS_JSON
"""

import json
import shutil
import sys

from held_memory import held


def write(folder, *architectures):
    """The tiny models, eight times as wide: about 200 MB each."""
    from tiny import weights

    vars(weights).update(N_EMBD=512, N_FF=1536, N_HEAD=8, HEAD_SIZE=64, WINDOW=512)
    weights.Weights.norm.__defaults__ = (weights.N_EMBD,)
    from tiny_models import tiny_model

    for architecture in architectures:
        shutil.move(tiny_model(architecture), f"{folder}/{architecture}.gguf")


def fill(source, n_ctx, n_seq=1, load_mode=None, repack=None, **settings):
    import pyllama as pl

    model = pl.Model(source, gpu_layers=0, load_mode=load_mode, repack=repack)
    context = pl.Context(model, n_ctx=n_ctx, n_seq=n_seq, threads=1, **settings)
    batch = pl.Batch(context)
    batch.add([5 + position % 200 for position in range(n_ctx - 1)])
    context.decode(batch)
    batch.clear()
    for seq in range(n_seq):
        batch.add([5], seq=seq)
    context.decode(batch)
    return context


def measure(source, keywords):
    from tiny_models import tiny_model

    import pyllama as pl

    keywords = json.loads(keywords)
    fill(tiny_model("llama", vocab="test"), 64).model.close()  # so that code is not counted
    before = held()
    context = fill(source, **keywords)
    measured = held() - before
    stated = pl.inspect(source, gpu_layers=0, **keywords).memory
    print(json.dumps({"kind": context.memory.kind, "measured": measured, **vars(stated)}))


if __name__ == "__main__":
    {"write": write, "measure": measure}[sys.argv[1]](*sys.argv[2:])
