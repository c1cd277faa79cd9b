"""Opens numbered mutants of one kind of input: `python -m fuzz.campaign KIND FIRST STOP`, in tests/.

A forked worker takes them in turn, under caps on memory and time. If it dies, another takes over.
Each mutant depends on its number alone, so a fault can be repeated by itself.
"""

import json
import os
import pkgutil
import reprlib
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from random import Random

import pyllama as pl

MEMORY = 3 * 2**30
SECONDS = 100  # over a trial's own limit
# Each is imported only when it is asked for. The quick run of each takes so many mutants.
TARGETS = {
    "model": ("targets:ModelFiles", 12),
    "state": ("targets:StateFiles", 12),
    "conversation": ("targets:ConversationFiles", 12),
    "lora": ("targets:LoraFiles", 12),
    "control-vector": ("targets:ControlVectorFiles", 12),
    "projector": ("targets:ProjectorFiles", 12),
    "cache-entry": ("kept_files:CacheEntries", 40),
    "conversation-options": ("kept_files:ConversationOptions", 60),
    "peft": ("adapter_files:PeftFolders", 60),
    "split-lora": ("adapter_files:SplitLoras", 40),
    "sound": ("media_files:Sounds", 60),
    "image": ("media_files:Images", 150),
    "video": ("media_files:Videos", 40),
    "chat-request": ("request_bodies:ChatRequests", 30),
    "messages-request": ("request_bodies:MessagesRequests", 30),
    "responses-request": ("request_bodies:ResponsesRequests", 30),
    "speech-request": ("request_bodies:SpeechRequests", 15),
    "schema": ("tool_calls:Schemas", 25),
    "reply": ("tool_calls:Replies", 15),
    "mcp-configuration": ("mcp_messages:Configurations", 300),
    "mcp-answer": ("mcp_messages:Answers", 40),
}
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
                    # If it cannot write a mutant, that ends the run.
                    damage = json.loads(lines.readline())
                    number, numbers, outcome = numbers[0], numbers[1:], lines.readline().strip()
                    if outcome not in ("loaded", "refused"):
                        outcome = f"{number}: {outcome or _DIED}, after {damage}"
                    yield outcome
                    if _DIED in outcome:
                        break
            os.waitpid(worker, 0)


def _work(kind, numbers, folder, pipe):
    import resource  # Windows has none, and must still read TARGETS

    try:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        warnings.simplefilter("ignore")
        tempfile.tempdir = str(folder)  # since it leaves by os._exit
        target = pkgutil.resolve_name(f"fuzz.{TARGETS[kind][0]}")()
        for number in numbers:
            signal.alarm(SECONDS)
            random, path = Random(f"{kind} {number}"), folder / f"{number}.gguf"
            print(json.dumps(" ".join(map(_short, target.write(random, path)))), file=pipe)
            print(_outcome(target, random, path), file=pipe)
            shutil.rmtree(path) if path.is_dir() else path.unlink()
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
