"""Opens numbered mutants of one kind of file: `python -m fuzz.campaign KIND FIRST STOP`, in tests/.

A forked worker takes them in turn, under caps on memory and time. If it dies, another takes over.
Each mutant depends on its number alone, so a fault can be repeated by itself.
"""

import json
import os
import reprlib
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from random import Random

from fuzz.targets import TARGETS

import pyllama as pl

MEMORY = 3 * 2**30
SECONDS = 100  # over a trial's own limit
_DIED = "the process died or hung"


def outcomes(kind, numbers):
    """For each mutant "loaded", "refused", or a line that describes a fault."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"PYLLAMA_CACHE": folder, "GGML_NO_BACKTRACE": "1"}
        while numbers:
            reader, writer = os.pipe()
            if not (worker := os.fork()):
                _work(kind, numbers, Path(folder), os.fdopen(writer, "w", buffering=1))
            os.close(writer)
            with os.fdopen(reader) as lines:
                while numbers:
                    damage = json.loads(
                        lines.readline()
                    )  # if it cannot write one, that ends the run
                    number, numbers, outcome = numbers[0], numbers[1:], lines.readline().strip()
                    if outcome not in ("loaded", "refused"):
                        outcome = f"{number}: {outcome or _DIED}, after {damage}"
                    yield outcome
                    if _DIED in outcome:
                        break
            os.waitpid(worker, 0)


def _work(kind, numbers, folder, pipe):
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        warnings.simplefilter("ignore")
        target = TARGETS[kind]()
        for number in numbers:
            signal.alarm(SECONDS)
            random, path = Random(f"{kind} {number}"), folder / f"{number}.gguf"
            print(json.dumps(" ".join(map(_short, target.write(random, path)))), file=pipe)
            print(_outcome(target, random, path), file=pipe)
            path.unlink()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _outcome(target, random, path):
    try:
        target.use(random, path)
    except pl.Error:
        return "refused"
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{error!a:.200} from {Path(place.filename).name}:{place.lineno}"
    return "loaded"


def _short(note):
    shortener = reprlib.Repr()
    shortener.maxstring = 60
    return shortener.repr(note)


if __name__ == "__main__":
    for line in outcomes(sys.argv[1], range(int(sys.argv[2]), int(sys.argv[3]))):
        print(line, flush=True)
