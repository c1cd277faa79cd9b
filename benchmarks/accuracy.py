"""Perplexity, and KL divergence from the BF16 file, for our kernels and for the engine's own.

Both read the same tokens of workloads.PROSE at Q4_K_M, in windows that each start with an empty cache.
What the engine's own kernels give, the reference included, is kept on disk.
"""

import argparse
import hashlib
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import peers
from cells import REAL_MODELS
from workloads import PROSE, THREADS

import pyllama as pl

WINDOW = 512
_SWITCH = "PYLLAMA_STOCK_KERNELS"
Windows = list[list[int]]


def windows_of(model: Path, count: int) -> Windows:
    """`count` tokens are predicted in all: each window's, but for its first."""
    with pl.Model(model, vocab_only=True) as opened:
        tokens = opened.vocab.encode(PROSE, add_special=False)[: count + 1]
    return [tokens[start : start + WINDOW + 1] for start in range(0, len(tokens) - 1, WINDOW)]


def predictions(model: Path, windows: Windows) -> Iterator[tuple[int, np.ndarray]]:
    """Each token, and the log probabilities that came before it."""
    with pl.Model(model) as opened, pl.Context(opened, n_ctx=WINDOW, threads=THREADS) as context:
        for window in windows:
            context.memory.clear()
            batch = pl.Batch(context)
            batch.add(window[:-1], output="all")
            context.decode(batch)
            for index, token in enumerate(window[1:]):
                logits = context.logits(index).astype(np.float64)
                logits -= logits.max()
                yield token, logits - np.log(np.exp(logits).sum())


def save_reference(path: Path, model: Path, windows: Windows) -> None:
    _save(path, [row.astype(np.float32) for _, row in predictions(model, windows)])


def save_errors(path: Path, model: Path, windows: Windows, reference: Path) -> None:
    """For each token, its loss and the divergence."""
    pairs = zip(predictions(model, windows), np.load(reference, mmap_mode="r"), strict=True)
    _save(
        path, [(-row[token], (np.exp(true) * (true - row)).sum()) for (token, row), true in pairs]
    )


def in_child(work: Callable[..., None], *arguments: object, stock: bool) -> None:
    """A process chooses its kernels once."""
    os.environ.pop(_SWITCH, None)
    if stock:
        os.environ[_SWITCH] = "1"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        child.submit(work, *arguments).result()


def compare(name: str, quantization: str, count: int) -> None:
    exact, model = (
        pl.inspect(f"{REAL_MODELS.get(name, name)}:{kind}", progress=True).path
        for kind in ("BF16", quantization)
    )
    windows = windows_of(model, count)
    reference = _file("reference", exact, windows)
    stock_file, our_file = (_file(who, exact, model, windows) for who in ("stock", "ours"))
    if not reference.exists():
        in_child(save_reference, reference, exact, windows, stock=True)
    if not stock_file.exists():
        in_child(save_errors, stock_file, model, windows, reference, stock=True)
    in_child(save_errors, our_file, model, windows, reference, stock=False)

    ours, stock = np.load(our_file), np.load(stock_file)
    targets = [token for window in windows for token in window[1:]]
    exact_loss = -np.load(reference, mmap_mode="r")[range(len(targets)), targets].mean()
    (our_loss, our_divergence), (stock_loss, stock_divergence) = ours.mean(0), stock.mean(0)
    loss_error, divergence_error = (ours - stock).std(0, ddof=1) / math.sqrt(len(targets))
    print(
        f"{name}:{quantization}, {len(targets)} tokens (± is the paired difference's standard error)\n"
        f"  perplexity     ours {math.exp(our_loss):.4f}, stock {math.exp(stock_loss):.4f}, "
        f"BF16 {math.exp(exact_loss):.4f}: "
        f"ours is {math.expm1(our_loss - stock_loss):+.2%} ± {loss_error:.2%}\n"
        f"  KL divergence  ours {our_divergence:.5f}, stock {stock_divergence:.5f}: "
        f"ours is {our_divergence - stock_divergence:+.5f} ± {divergence_error:.5f}",
        flush=True,
    )


def _file(kind: str, *depends_on: object) -> Path:
    digest = hashlib.sha256(repr(depends_on).encode()).hexdigest()[:16]
    return peers.folder() / f"accuracy-{kind}-{digest}.npy"


def _save(path: Path, rows: list) -> None:
    np.save(partial := path.with_suffix(".partial.npy"), np.array(rows))
    partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"{', '.join(REAL_MODELS)}, or a checkpoint's repository"
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(REAL_MODELS), help=names)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--quantization", default="Q4_K_M")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be at least 2")
    for name in options.models:
        compare(name, options.quantization, options.tokens)


if __name__ == "__main__":
    main()
