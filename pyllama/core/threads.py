"""The compute threads of a context."""

import functools
import warnings
from collections.abc import Callable

from pyllama.capi import ffi, lib
from pyllama.core import devices, machine
from pyllama.core.engine import Pointer

# A few milliseconds of spinning: enough to bridge the gap between two steps, and no more.
_POLL = 1


def count(requested: int | None) -> int:
    """Threads spin while they wait for each other, so one too many stalls them all."""
    usable = machine.usable_cpus()
    if requested is None:
        return min(usable, machine.physical_cores() or usable, machine.cpu_quota() or usable)
    if requested > usable:
        message = (
            f"{requested} threads were asked for, but {usable} CPUs are usable: using {usable}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return min(requested, usable)


def attach_pool(context: Pointer, threads: int) -> Callable[[], object]:
    """Without a pool, ggml starts new threads for every step. Returns what frees it."""
    params: Pointer = ffi.new(
        "struct ggml_threadpool_params *", lib.ggml_threadpool_params_default(threads)
    )
    params.poll = _POLL
    new = _cpu_function(
        "ggml_threadpool_new", "ggml_threadpool_t(*)(struct ggml_threadpool_params*)"
    )
    pool = new(params)
    lib.llama_attach_threadpool(context, pool, pool)
    return functools.partial(
        _cpu_function("ggml_threadpool_free", "void(*)(ggml_threadpool_t)"), pool
    )


def _cpu_function(name: str, signature: str) -> Pointer:
    plugin = lib.ggml_backend_dev_backend_reg(devices.cpu())
    return ffi.cast(signature, lib.ggml_backend_reg_get_proc_address(plugin, name.encode()))
