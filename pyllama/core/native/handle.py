"""Ownership of native memory.

A call holds a handle's lock while it uses the pointer, and closing takes every such lock before it
frees anything. They are plain locks because `with lock:` is the one way to acquire and release that
Ctrl-C cannot split.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

from pyllama._base import exiting
from pyllama.core.native.engine import Pointer
from pyllama.errors import ClosedError

if TYPE_CHECKING:
    from typing_extensions import Self

_AT_EXIT = ", because Python is exiting"


class Handle:
    """Owns a pointer, and frees it on `close`, at exit, or when nothing refers to it any more.

    Calls on a `shared` handle run side by side; others take turns. One that `needs_threads` is
    closed in a forked child, where its threads do not exist.
    """

    def __init__(
        self,
        name: str,
        pointer: Pointer,
        free: Callable[[Pointer], object],
        parent: Handle | None = None,
        *,
        shared: bool = False,
        needs_threads: bool = False,
    ) -> None:
        self._parent = parent  # pins it
        self._shared = shared
        above = parent.block if parent else _process
        self.block: _Block = _Block(name, pointer, free, above, needs_threads)
        weakref.finalize(self, self.block.release).atexit = False

    @property
    def lock(self) -> threading.RLock:
        return self.block.lock(threading.get_ident() if self._shared else 0)

    @property
    def common_lock(self) -> threading.RLock:
        """For the few calls on a shared handle that must take turns."""
        return self.block.lock(-1)

    @property
    def pointer(self) -> Pointer:
        """Valid for as long as `lock` is held."""
        if self.block.closed:
            self.block.refuse()
        return self.block.pointer

    @property
    def closed(self) -> bool:
        return bool(self.block.closed)

    def close(self) -> None:
        self.block.release()


class _Block:
    """What outlives a Handle, so that children are freed before parents even in a garbage cycle."""

    def __init__(
        self,
        name: str,
        pointer: Pointer,
        free: Callable[[Pointer], object],
        parent: _Block | None,
        needs_threads: bool,
    ) -> None:
        self.name = name
        self.pointer = pointer
        self.free = free
        self.needs_threads = needs_threads
        self.closed = ""  # once it is, the message for whoever still calls
        self.locks: dict[int, threading.RLock] = {}
        self.closing = threading.RLock()
        self.children: set[_Block] = set()
        self.siblings: set[_Block] = parent.children if parent else set()
        self.siblings.add(self)

    def lock(self, key: int) -> threading.RLock:
        return self.locks.get(key) or self.locks.setdefault(key, threading.RLock())

    def refuse(self) -> NoReturn:
        if self.closed.endswith(_AT_EXIT) and threading.current_thread().daemon:
            raise SystemExit  # Python is about to stop this thread, and a traceback would be noise
        raise ClosedError(self.closed)

    def release(self, cause: str = "") -> None:
        """Free the pointer, unless this thread is itself inside a call that uses it."""
        self.closed = self.closed or f"this {self.name} is closed{cause}"
        if self.in_use_by_this_thread():
            return  # closed from a callback or signal handler; the finalizer will free it
        with self.closing:
            for lock in list(self.locks.values()):
                with lock:
                    pass
            for child in list(self.children):
                child.release(cause or f", because its {self.name} was")
            pointer, self.pointer = self.pointer, None
            if pointer is not None:
                self.free(pointer)
            self.siblings.discard(self)

    def in_use_by_this_thread(self) -> bool:
        locks = (self.closing, *list(self.locks.values()))
        owned = any(lock._is_owned() for lock in locks)  # type: ignore[attr-defined]  # noqa: SLF001
        return owned or any(child.in_use_by_this_thread() for child in list(self.children))

    def after_fork(self, lost: bool = False) -> None:
        in_call = 0 in self.locks and not self.locks[0].acquire(blocking=False)
        if lost := lost or self.needs_threads or in_call:
            self.closed = self.closed or f"this {self.name} belongs to the process before the fork"
            self.pointer = None  # freeing it would wait for threads that are gone
        self.locks, self.closing = {}, threading.RLock()
        for child in self.children:
            child.after_fork(lost)


_process = _Block("engine", None, lambda pointer: None, None, needs_threads=False)
# A daemon thread that is still in the engine when its libraries shut down would crash the process.
exiting.last.callback(_process.release, _AT_EXIT)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.after_fork)


@contextmanager
def delaying_exit() -> Iterator[None]:
    """For calls into the engine that no handle covers yet."""
    with _process.lock(threading.get_ident()):
        if _process.closed and threading.current_thread().daemon:
            _process.refuse()
        yield


class Closeable:
    """`with` for whatever has `close`."""

    def close(self) -> None:
        """Free what it holds."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled; make another")


class Cancellable(Closeable):
    """Leaving `with` or `async with`, or dropping the object, cancels it."""

    def cancel(self) -> None:
        """End it."""
        raise NotImplementedError

    def close(self) -> None:
        """The same as `cancel`."""
        self.cancel()

    def __del__(self) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()


class Resource(Closeable):
    """An object that owns native memory."""

    _handle: Handle

    @property
    def handle(self) -> Pointer:
        """The C pointer, for `pyllama.capi`. It is valid until this object is closed."""
        return self._handle.pointer

    @property
    def closed(self) -> bool:
        """Whether it, or what it depends on, has been closed."""
        return self._handle.closed

    def close(self) -> None:
        """Wait for calls in flight, close what depends on this object, and free its memory."""
        self._handle.close()
