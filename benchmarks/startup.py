"""How much longer `pyllama --help` takes than starting Python."""

import statistics
import subprocess
import sys
import time

from harness import alternate

ROUNDS = 15


def seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    pair = {
        "pyllama --help": lambda _: seconds("-m", "pyllama", "--help"),
        "python": lambda _: seconds("-c", "pass"),
    }
    ours, bare = map(statistics.median, alternate(pair, ROUNDS).values())
    print(f"pyllama --help {ours:.3f} s, python {bare:.3f} s: {ours - bare:.3f} s more")


if __name__ == "__main__":
    main()
