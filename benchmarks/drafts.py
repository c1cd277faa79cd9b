"""Drafts on a hybrid model, against the same model without them.

The model is 8 layers of random weights in the shape of Qwen3.5 4B, at Q4_K_M, so its text is forced.

edit    the reply of the `edit` workload: a function, copied with another name
head    256 tokens that never repeat, with an MTP head that is always wrong
"""

import contextlib
import functools

import numpy as np
import shapes
from harness import arguments, compare
from workloads import CODE, EDIT, THREADS

import pyllama as pl

_LAYERS = 8


def forced(reply: list[int], logits: np.ndarray, history: list[int]) -> None:
    logits[reply[len(history)]] = logits.max() + 1


def measure(row: str, prompt: list[int], reply: list[int], rounds: int) -> None:
    path = shapes.few_layers("qwen3.5-4b", "Q4_K_M", _LAYERS, mtp=row == "head")
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(pl.Model(path))

        def rate(draft: bool, run: int) -> float:
            # Anew, since a head's first guesses cost the most.
            with pl.LLM(model, n_ctx=1024, threads=THREADS, draft=draft) as llm:
                sampler = functools.partial(forced, reply)
                options = {"max_tokens": len(reply), "temperature": 0, "ignore_eos": True}
                done = llm.complete(prompt, sampler=sampler, **options)
            if done.tokens != reply or bool(done.usage.drafted_tokens) != draft:
                raise RuntimeError(f"the work was not what it should be: {done.usage}")
            return (len(reply) - 1) / done.timings.generation

        contenders = {"drafts": True, "none": False}
        rates = {name: functools.partial(rate, draft) for name, draft in contenders.items()}
        compare(row, "tokens/s", rates, rounds)


def main() -> None:
    options = arguments(__doc__, ["edit", "head"])
    with pl.Model(options.model, vocab_only=True) as speller:
        name = CODE.split()[1].partition("(")[0]
        texts = EDIT, f"```python\n{CODE.replace(name, 'report')}```"
        edit = [speller.vocab.encode(text) for text in texts]
    work = {"edit": edit, "head": [list(range(300, 332)), list(range(1000, 1256))]}
    for row in options.rows:
        measure(row, *work[row], options.rounds)


if __name__ == "__main__":
    main()
