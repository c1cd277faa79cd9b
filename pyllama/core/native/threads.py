"""The compute threads of a context."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pyllama._base import checks, machine
from pyllama.capi import _native, ffi, lib
from pyllama.core.native import devices, engine
from pyllama.core.native.engine import Pointer

# A few milliseconds of spinning: enough to bridge the gap between two steps, and no more.
_POLL = 1

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.forget_seats)


def count(requested: int | None, cpus: Sequence[int] = ()) -> int:
    """More threads than CPUs would only take turns."""
    usable = len(cpus) or machine.usable_cpus()
    if requested is None:
        return min(usable, machine.busy_cpus())
    if requested > usable:
        message = (
            f"{requested} threads were asked for, but {usable} CPUs are usable: using {usable}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return min(requested, usable)


class Pool:
    """Without one, ggml starts new threads for every step."""

    def __init__(
        self, context: Pointer, cpus: Sequence[int], *, pinned: bool, on_cpu: bool
    ) -> None:
        self.threads = 0
        self._context, self._batch_threads = context, 0
        self._guests: list[Pointer] = []
        self._on_cpu = on_cpu
        self._cpus = cpus
        self._pinned = pinned
        self._busy_cpus = machine.busy_cpus()  # now, since `resize` may run on a pinned thread
        # One for each size, since spare threads spin too. The engine puts the last one to sleep at
        # its next step, so all are kept to the end.
        self._pools: dict[int, Pointer] = {}

    def allowed(self, requested: int) -> int:
        return count(checks.integer("threads", requested, 1, lib.GGML_MAX_N_THREADS), self._cpus)

    def resize(self, threads: int, threads_batch: int) -> None:
        if (size := max(threads, threads_batch)) not in self._pools:
            self._pools[size] = self._new(size)
        pool = self._pools[size]
        for context in (self._context, *self._guests):
            lib.llama_attach_threadpool(context, pool, pool)
            lib.llama_set_n_threads(context, threads, threads_batch)
        self.threads, self._batch_threads = threads, threads_batch
        if self._on_cpu:  # see bindings/native/cpu_lease.h
            addresses = engine.address(self._context), engine.address(pool)
            _native.take_seat(*addresses, size, self._busy_cpus)

    @contextmanager
    def lent_to(self, guest: Pointer) -> Iterator[None]:
        """To a context that computes only between this one's steps."""
        self._guests.append(guest)
        try:
            self.resize(self.threads, self._batch_threads)
            yield
        finally:
            self._guests.remove(guest)

    def free_with_context(self, context: Pointer) -> None:
        _native.leave_seat(engine.address(context))
        lib.llama_free(context)
        for pool in self._pools.values():
            _cpu_function("ggml_threadpool_free", "void(*)(ggml_threadpool_t)")(pool)

    def _new(self, size: int) -> Pointer:
        params: Pointer = ffi.new(
            "struct ggml_threadpool_params *", lib.ggml_threadpool_params_default(size)
        )
        # Paused, so that the affinity goes to the thread that computes and not to this one.
        params.poll, params.paused, params.strict_cpu = _POLL, True, self._pinned
        for cpu in self._cpus:
            params.cpumask[cpu] = True
        signature = "ggml_threadpool_t(*)(struct ggml_threadpool_params*)"
        return _cpu_function("ggml_threadpool_new", signature)(params)


def _cpu_function(name: str, signature: str) -> Pointer:
    return engine.function(lib.ggml_backend_dev_backend_reg(devices.cpu()), name, signature)
