"""This machine's memory bandwidth and peak arithmetic, on the benchmark's threads."""

import ctypes
import statistics
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import peers
from harness import rate
from workloads import THREADS

from bindings import compiler

_BYTES = 2**28  # a thread: far more than a cache holds


class Limits:
    def __init__(self) -> None:
        library = peers.folder() / "limits.so"
        flags = ["-O2", "-ffp-contract=fast", compiler.native_flag(), "-shared", "-fPIC"]
        source = Path(__file__).with_suffix(".c")
        subprocess.run([*compiler.c_compiler(), *flags, source, "-o", library], check=True)
        self._lib = ctypes.CDLL(str(library))
        for name in ("read_memory", "multiply_and_add", "dot_products"):
            getattr(self._lib, name).restype = ctypes.c_double
        self._memory = np.ones((THREADS, _BYTES), np.uint8)

    def bytes_a_second(self) -> float:
        def read(thread: int) -> float:
            share = self._memory[thread].ctypes
            return sum(self._lib.read_memory(share, ctypes.c_size_t(_BYTES)) for _ in range(8))

        return _together(read)

    def integer_operations_a_second(self) -> float:
        return _together(lambda _: self._lib.dot_products(ctypes.c_size_t(50_000_000)))

    def float_operations_a_second(self) -> float:
        return _together(lambda _: self._lib.multiply_and_add(ctypes.c_size_t(50_000_000)))

    def summary(self, rounds: int) -> str:
        measures = {
            "GB/s of memory": self.bytes_a_second,
            "GFLOP/s": self.float_operations_a_second,
            "billion 8-bit operations a second": self.integer_operations_a_second,
        }
        return ", ".join(
            f"{statistics.median(measure() for _ in range(rounds)) / 1e9:.0f} {unit}"
            for unit, measure in measures.items()
        )


def _together(work: Callable[[int], float]) -> float:
    with ThreadPoolExecutor(THREADS) as threads:
        return rate(lambda: sum(threads.map(work, range(THREADS))))
