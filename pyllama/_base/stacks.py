"""Room for native code that recurses. Windows' Python gives a thread 2 MB, a quarter of Linux's."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_BYTES = 16 * 2**20
_resizing = threading.Lock()


def with_room(function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    call = partial(function, *arguments, **keywords)
    return _in_large_thread(call) if sys.platform == "win32" else call()


def _in_large_thread(call: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as thread:
        with _resizing:
            usual = threading.stack_size(_BYTES)
            try:
                outcome = thread.submit(call)
            finally:
                threading.stack_size(usual)
        return outcome.result()
