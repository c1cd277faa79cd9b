"""Ends a run whose actor dies at the same work every time, which Ray would repeat for ever.

Ray Data is dropping its option for that. So an actor notes on its node's disk what it begins, and
finds there, when it is restarted, what it did not live to finish.
"""

import hashlib
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray

from pyllama.errors import EngineError

MAX_DEATHS = 4


@contextmanager
def counted(doing: str, work: object) -> Iterator[None]:
    context = ray.get_runtime_context()
    name = hashlib.sha256(repr((context.get_actor_id(), work)).encode()).hexdigest()
    note = Path(context.get_temp_dir(), context.get_session_name(), f"pyllama-{name}")
    try:
        with note.open("ab") as file:
            if file.tell() >= MAX_DEATHS:
                raise EngineError(
                    f"the actor died {MAX_DEATHS} times while {doing} {reprlib.repr(work)}. "
                    "If its node ran out of memory, lower n_ctx or parallel, or reserve memory="
                )
            file.write(b".")
        yield
    finally:
        note.unlink(missing_ok=True)
