"""The options of `initLlama` and `loadModel`."""

import math
import re
from typing import Any

from pyllama._base import checks
from pyllama.compat import drafting, shared
from pyllama.compat.option import (
    PHONES,
    TYPES_ONLY,
    WASM,
    Given,
    Keywords,
    Option,
    elsewhere,
    left_out,
    local_path,
    needless,
    record,
    refusal,
    renamed,
    same,
)
from pyllama.core.native.devices import devices
from pyllama.errors import BackendError

_VARIANTS = checks.Choice(
    {name: name for name in ("default", "vulkan", "cuda", "snapdragon", "wasm")}
)
_FLASH = checks.Choice({"auto": "auto", "on": True, "off": False})
_POOLING = checks.Choice({**{name: name for name in ("none", "mean", "cls", "last")}, "rank": None})
_amount = checks.Number(0)


def _path(name: str, keyword: str) -> Option:
    return Option(
        name, f"`{keyword}=`", lambda value, _: {keyword: local_path(name, value) or None}
    )


def _load_mode(value: Any, given: Given) -> Keywords:
    maps = checks.boolean("use_mmap", given.get("use_mmap", True))
    if checks.boolean("use_mlock", given.get("use_mlock", False)):
        return {"load_mode": "mmap_mlock" if maps else "mlock"}
    return {"load_mode": "mmap" if maps else "none"} if "use_mmap" in given else {}


def _gpu_layers(value: Any, given: Given) -> Keywords:
    if checks.boolean("no_gpu_devices", given.get("no_gpu_devices", False)):
        return {"gpu_layers": 0}
    layers = checks.integer("n_gpu_layers", given.get("n_gpu_layers", -1), -1)
    return {"gpu_layers": None if layers < 0 else layers}


def _variant(value: Any, given: Given) -> Keywords:
    variant = _VARIANTS("lib_variant", value)
    if variant in ("snapdragon", "wasm"):
        raise refusal("lib_variant", WASM if variant == "wasm" else PHONES)
    found = [device.name for device in devices() if device.backend.lower() == variant]
    if variant != "default" and not found:
        raise BackendError(
            f"lib_variant={variant!r} finds no device: see pyllama.backends.install({variant!r})"
        )
    return {} if variant == "default" or given.get("devices") else {"devices": found}


def _cpus(value: Any, given: Given) -> Keywords:
    mask, cpus = checks.text("cpu_mask", value).replace(" ", ""), set[int]()
    for item in mask.split(",") if mask else ():
        found = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", item)
        if not found or not int(found[1]) <= (last := int(found[2] or found[1])):
            raise checks.invalid("cpu_mask", "numbers and ranges, such as '0-3,6'", value)
        cpus.update(range(int(found[1]), last + 1))
    return {"cpus": sorted(cpus) or None}


def _flash(value: Any, given: Given) -> Keywords:
    if "flash_attn_type" in given:
        return {"flash_attention": _FLASH("flash_attn_type", given["flash_attn_type"])}
    return {"flash_attention": value}


def _micro_batch(value: Any, given: Given) -> Keywords:
    names = (name for name in ("n_ubatch", "chunk_size") if name in given)
    return {"n_ubatch": min(checks.integer(name, given[name], 1) for name in names)}


def _pause(value: Any, given: Given) -> Keywords:
    gap = _amount("prompt_chunk_gap_ms", given.get("prompt_chunk_gap_ms", 0))
    on_cpu = checks.boolean("is_cpu_only", given.get("is_cpu_only", False))
    return {"prompt_pause": (2 if on_cpu else gap) / 1000 or None}


def _adapters(value: Any, given: Given) -> Keywords:
    found = [("lora", given["lora"], given.get("lora_scaled", 1))] if given.get("lora") else []
    for name, scale in (("lora_list", "scaled"), ("lora_adapters", "scale")):
        for item in checks.items(name, given.get(name, [])):
            fields = record(name, item, "path", scale)
            found.append((name, fields.get("path"), fields.get(scale, 1)))
    scales: dict[str, float] = {}
    for name, path, amount in found:
        path = str(checks.path(name, local_path(name, path)))
        scales[path] = scales.get(path, 0) + checks.Number()(f"a scale of {name}", amount)
    return {"adapters": scales or None}


def _norm(value: Any, given: Given) -> Keywords:
    order = checks.integer("embd_normalize", value, -1)
    return {"normalize": {-1: False, 0: "int16", 2: True}.get(order, order)}


def _checkpoint_bytes(value: Any, given: Given) -> Keywords:
    return {"checkpoint_bytes": math.floor(_amount("state_cache_budget_mb", value) * 2**20)}


def _repack(value: Any, given: Given) -> Keywords:
    return {"repack": not checks.boolean("no_extra_bufts", value)}


def _parses_calls(value: Any, given: Given) -> Keywords:
    return {"tool_choice": None if checks.boolean("parse_tool_calls", value) else "none"}


def _devices(value: Any, given: Given) -> Keywords:
    return {"devices": checks.items("devices", value) or None}


OPTIONS = [
    _path("model", "source"),
    *same("n_ctx", note="0 is the default, the trained length up to 8,192", meanings={0: None}),
    *same("n_batch"),
    Option("n_ubatch", "`n_ubatch=`", _micro_batch),
    renamed("n_parallel", "parallel"),
    renamed("n_threads", "threads", meanings={0: None, -1: None}),
    Option("cpu_mask", "`cpus=`", _cpus),
    renamed("cpu_strict", "pin_threads"),
    Option(
        "n_gpu_layers", "`gpu_layers=`. With no GPU, a count raises. -1 is the default", _gpu_layers
    ),
    Option("no_gpu_devices", "`gpu_layers=0`", _gpu_layers),
    Option("devices", "`devices=`", _devices),
    Option(
        "lib_variant",
        "`devices=` of that backend, after `pl.backends.install`. Snapdragon is left out",
        _variant,
    ),
    renamed("n_cpu_moe", "cpu_experts", meanings={0: None}),
    Option("use_mmap", "`load_mode=`", _load_mode),
    Option("use_mlock", "`load_mode=`", _load_mode),
    Option("no_extra_bufts", "`repack=False`", _repack),
    *same("vocab_only", note="It is for `pl.Model`", meanings={False: None}),
    Option("flash_attn_type", "`flash_attention=`", _flash),
    Option("flash_attn", "`flash_attention=`", _flash),
    *same("cache_type_k", "cache_type_v", "swa_full"),
    *needless("requests always share one pool, of `cache_tokens=`", "kv_unified"),
    renamed("ctx_shift", "context_shift"),
    Option("state_cache_budget_mb", "`checkpoint_bytes=`", _checkpoint_bytes),
    renamed("state_cache_max_checkpoints", "max_checkpoints", "0 is no limit", {0: None}),
    *same("rope_freq_base", "rope_freq_scale", note="0 is the model's", meanings={0: None}),
    *same(
        "yarn_ext_factor",
        "yarn_attn_factor",
        "yarn_beta_fast",
        "yarn_beta_slow",
        note="-1 is the model's",
        meanings={-1: None},
    ),
    Option("chunk_size", "`n_ubatch=`", _micro_batch),
    Option("prompt_chunk_gap_ms", "`prompt_pause=`, in seconds", _pause),
    Option("is_cpu_only", "`prompt_pause=0.002`", _pause),
    Option(
        "embedding",
        "The keywords are for `pl.Embedder` or `pl.Reranker`, without those for generation",
        lambda value, given: {},
    ),
    Option(
        "pooling_type",
        '`pooling=`. For "rank", use `pl.Reranker`',
        lambda value, given: {"pooling": _POOLING("pooling_type", value)},
    ),
    Option("embd_normalize", "`normalize=`", _norm),
    *(
        Option(name, "`adapters=`", _adapters)
        for name in ("lora", "lora_scaled", "lora_list", "lora_adapters")
    ),
    _path("mmproj", "projector"),
    *needless("media are parts of a prompt, and no text stands for them", "image_marker"),
    *needless("all that the projector can do is allowed", "capabilities"),
    shared.jinja("use_jinja"),
    renamed("reasoning_budget", "thinking", "-1 is True", {-1: True}),
    Option("parse_tool_calls", 'False is `tool_choice="none"`', _parses_calls),
    *shared.OPTIONS,
    *drafting.options(loading=True),
    *elsewhere(
        'call `logging.basicConfig()`, and set the level of the logger "pyllama.engine"',
        "verbose",
    ),
    *left_out(TYPES_ONLY, "logits_all"),
    *left_out(PHONES, "is_model_asset", "is_model_draft_asset"),
    *left_out(WASM, "wasm"),
]
