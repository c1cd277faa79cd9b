"""A wheel, which picks its CPU variant, against this build for the machine's own processor."""

import argparse
import functools
import sys

from against_peers import started
from harness import arguments, compare


def main() -> None:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("--python", required=True, help="an interpreter that has the wheel")
    options = arguments(__doc__, ["greedy", "prompt", "eight"], own)
    pythons = {"wheel": options.python, "native": sys.executable}
    commands = {name: (python, "Pyllama", ["plain"]) for name, python in pythons.items()}
    with started(commands, options.model) as runners:
        for row in options.rows:
            pair = {name: functools.partial(runner.figure, row) for name, runner in runners.items()}
            compare(row, "tokens/s", pair, options.rounds)


if __name__ == "__main__":
    main()
