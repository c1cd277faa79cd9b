"""From `Llama`'s arguments to a file, a `Model`, and the `LLM` and `Embedder` that share it."""

import contextlib
import fnmatch
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyllama as pl
from pyllama._base import checks
from pyllama.compat.llama_cpp import llama_cpp
from pyllama.compat.llama_cpp.llama_cache import tiers_of
from pyllama.compat.llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from pyllama.compat.llama_cpp.llama_types import Json

Folder = str | os.PathLike[str] | None

_REFUSED = ("kv_overrides", "numa", "spm_infill", "tokenizer")
_OBSOLETE = {"device", "f16_kv", "low_vram", "mul_mat_q", "n_parts"}  # which frameworks still pass
_UNLESS_DEFAULT = {  # argument: the value that leaves it to the model or to pyllama
    "n_ubatch": 512,
    "offload_kqv": True,
    "op_offload": None,
    "swa_full": None,
    "rope_freq_base": 0,
    "rope_freq_scale": 0,
    "yarn_ext_factor": -1,
    "yarn_attn_factor": 1,
    "yarn_beta_fast": 32,
    "yarn_beta_slow": 1,
    "yarn_orig_ctx": 0,
}
_CODED = {  # argument: its setting, and the prefix of its constants
    "rope_scaling_type": ("rope_scaling", "LLAMA_ROPE_SCALING_TYPE_"),
    "type_k": ("cache_type_k", "GGML_TYPE_"),
    "type_v": ("cache_type_v", "GGML_TYPE_"),
}


class TooLongError(pl.ContextFullError, ValueError):
    pass


class LoadError(pl.ModelError, ValueError):
    pass


@contextlib.contextmanager
def value_errors() -> Iterator[None]:
    """Programs catch these two as `ValueError`, and tell the first by the words in its message."""
    try:
        yield
    except pl.ContextFullError as error:
        message = f"{error.needed} tokens exceed context window or batch: {error}"
        raise TooLongError(message, error.needed, error.available) from None
    except pl.ModelError as error:
        raise LoadError(*error.args) from None


class Engine:
    """Opens each of its parts when it is first wanted. `given` holds every argument of `Llama`."""

    def __init__(self, given: Json, extra: Json, projector: Json) -> None:
        _refuse_or_warn(given, extra)
        path = checks.path("model_path", given["model_path"])  # a Path never names a repository
        self.given, self.compute = given, _compute_settings(given)
        self.n_ctx: int = (
            checks.integer("n_ctx", given["n_ctx"] or 0) or pl.inspect(path).n_ctx_train
        )
        self.n_batch: int = min(self.n_ctx, checks.integer("n_batch", given["n_batch"] or 512, 1))
        self.model = pl.Model(path, fit_tokens=2 * self.n_ctx, **_model_settings(given))
        self.vocab = self.model.vocab
        own = self.model.metadata.get(f"{self.model.architecture}.pooling_type", 0)
        self.pooling_type: int = own if given["pooling_type"] == -1 else given["pooling_type"]
        parallel = extra.get("parallel", min(4, given["n_ubatch"]))
        self._keywords = {"n_ctx": self.n_ctx, "parallel": parallel, **projector, **self.compute}
        self._tiers, self._lock = tiers_of(None), threading.Lock()
        self._llm: pl.LLM | None = None
        self.embedder = self._open_embedder() if given["embedding"] else None

    @property
    def llm(self) -> pl.LLM:
        with self._lock:
            if self._llm is None:
                lora = self.given["lora_path"]
                adapters: Any = {Path(lora): self.given["lora_scale"]} if lora else None
                self._llm = pl.LLM(self.model, adapters=adapters, **self._tiers, **self._keywords)
            return self._llm

    def set_cache(self, cache: object) -> None:
        """The old `LLM` is only dropped, so that the requests that it is running can end."""
        tiers = tiers_of(cache)
        with self._lock:
            self._tiers, self._llm = tiers, None
        if not self.embedder:
            _ = self.llm  # so that a bad folder is refused now

    def close(self) -> None:
        for part in filter(None, (self._llm, self.embedder, self.model)):
            part.close()

    def _open_embedder(self) -> pl.Embedder:
        pooling = _name_of("pooling_type", self.pooling_type, "LLAMA_POOLING_TYPE_")
        if pooling == "rank":
            raise pl.UnsupportedError("pooling_type RANK is not supported: use pyllama.Reranker")
        if self.given["lora_path"]:
            raise pl.UnsupportedError("lora_path is not supported with embedding=True")
        return pl.Embedder(
            self.model, pooling=pooling, default_prompt="", n_ctx=self.n_batch, **self.compute
        )


def downloaded(repo_id: str, pattern: str, local_dir: Folder, cache_dir: Folder) -> str:
    """The one file of a repository that a name or a glob stands for."""
    import huggingface_hub  # slow to import

    names = [checks.text("filename", pattern)]
    if set(pattern) & set("*?["):  # a plain name also works offline
        files = [file.rfilename for file in huggingface_hub.model_info(repo_id).siblings or ()]
        if len(names := fnmatch.filter(files, pattern)) != 1:
            raise LoadError(
                f"{pattern!r} must match one file of {repo_id}, and matches {len(names)}: "
                f"choose among {', '.join(names or files)}"
            )
    folders: Json = {"local_dir": local_dir, "cache_dir": cache_dir}
    return str(huggingface_hub.hf_hub_download(repo_id, names[0], **folders))


def as_text(metadata: Mapping[str, Any]) -> dict[str, str]:
    """As the C API spells the values, and without the lists."""
    spellers: dict[type, Any] = {
        bool: lambda value: str(value).lower(),
        float: "{:f}".format,
        int: str,
        str: str,
    }
    return {k: spellers[type(v)](v) for k, v in metadata.items() if type(v) in spellers}


def _refuse_or_warn(given: Json, extra: Json) -> None:
    for name in (name for name in _REFUSED if given[name]):
        raise pl.UnsupportedError(f"{name} is not supported by pyllama's Llama: leave it out")
    if given["attention_type"] != llama_cpp.LLAMA_ATTENTION_TYPE_UNSPECIFIED:
        raise pl.UnsupportedError("attention_type is not supported: the model's own is used")
    if not isinstance(given["draft_model"], LlamaPromptLookupDecoding | None):
        raise pl.UnsupportedError(
            "draft_model must be a LlamaPromptLookupDecoding: pyllama.LLM takes a model as draft="
        )
    # The original drops these in silence, so working programs have them.
    if unknown := sorted(extra.keys() - _OBSOLETE - {"parallel"}):
        warnings.warn(f"Llama has no use for {', '.join(unknown)}", stacklevel=4)


def _model_settings(given: Json) -> Json:
    mapped, locked = bool(given["use_mmap"]), bool(given["use_mlock"])
    settings: Json = {
        "vocab_only": bool(given["vocab_only"]),
        "load_mode": [["none", "mlock"], ["auto", "mmap_mlock"]][mapped][locked],
    }
    layers = checks.integer("n_gpu_layers", given["n_gpu_layers"] or 0, -checks.INT32_MAX)
    if not layers:
        return settings | {"gpu_layers": 0}
    if not llama_cpp.llama_supports_gpu_offload():  # there, the number is a wish and no demand
        return settings
    shares = {"tensor_split": given["tensor_split"]} if given["tensor_split"] else {}
    return settings | {
        "gpu_layers": "auto" if layers < 0 else layers,
        "split_mode": _name_of("split_mode", given["split_mode"], "LLAMA_SPLIT_MODE_"),
        "main_gpu": given["main_gpu"],
        **shares,
    }


def _compute_settings(given: Json) -> Json:
    settings = {n: given[n] for n, same in _UNLESS_DEFAULT.items() if given[n] not in (same, None)}
    for name, (setting, prefix) in _CODED.items():
        if given[name] not in (None, -1):
            settings[setting] = _name_of(name, given[name], prefix)
    for name in ("n_threads", "n_threads_batch"):
        if checks.integer(name, given[name] or 0, -1) > 0:
            settings[name.removeprefix("n_")] = given[name]
    return settings


def _name_of(argument: str, code: int, prefix: str) -> Any:
    names = {v: k for k, v in vars(llama_cpp).items() if k.startswith(prefix)}
    if code not in names:
        raise checks.invalid(argument, f"one of {', '.join(names.values())}", code)
    return names[code].removeprefix(prefix).lower()
