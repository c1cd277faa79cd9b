"""What a context of a loaded model would need. Measuring loads the vocabulary again, so it is rare."""

from collections import Counter
from contextlib import ExitStack
from weakref import WeakKeyDictionary

from pyllama.capi import lib
from pyllama.core.model import footprint
from pyllama.core.model.footprint import HOST, Needs
from pyllama.core.model.model import ModelFile, loaded
from pyllama.core.native.engine import Pointer

_measured: WeakKeyDictionary[ModelFile, dict[object, Needs]] = WeakKeyDictionary()


class Gauge(ExitStack):
    """Within `with`, it loads each model's shell at most once."""

    def __init__(self) -> None:
        super().__init__()
        self._shells: dict[ModelFile, Pointer] = {}

    def measure(self, model: ModelFile, params: Pointer) -> Needs:
        known = _measured.setdefault(model, {})
        key = tuple(getattr(params, name) for name in dir(params) if "threads" not in name)
        if key not in known:
            if model not in self._shells:
                self.enter_context(loaded(model).handle.lock)  # for which closing and exit wait
                if not loaded(model).files.are_at_their_paths():
                    return Needs(cache=Counter({HOST: at_most(model, params)}))
                self._shells[model] = self.enter_context(loaded(model).loader.shell())
            known[key] = footprint.measure(self._shells[model], params)
        return known[key]


def at_most(model: ModelFile, params: Pointer) -> int:
    """A generous estimate in bytes, from the model's dimensions alone."""
    with loaded(model).handle.lock:
        pointer = model.handle
        has_state = lib.llama_model_is_recurrent(pointer) or lib.llama_model_is_hybrid(pointer)
        # The engine makes room for an encoder's output of the trained length.
        span = max(params.n_ctx, model.n_ctx_train * lib.llama_model_has_encoder(pointer))
    heads = _largest(model, "head_count") or 1
    head = max(_largest(model, "key_length"), _largest(model, "value_length"))
    row = (_largest(model, "head_count_kv") or heads) * (head or model.n_embd // heads)
    value_bytes = 4 if lib.GGML_TYPE_F32 in (params.type_k, params.type_v) else 2
    # Doubled, for the architectures that cache more than keys and values.
    cache = 2 * (2 * model.n_layer * row * value_bytes + 64) * params.n_ctx
    states = 4096 * model.n_layer * model.n_embd * params.n_seq_max if has_state else 0
    states *= 1 + params.n_rs_seq
    for_each_token = 2 * (heads + 2) * span + len(model.vocab) + 64 * model.n_embd
    logits = len(model.vocab) * params.n_seq_max
    return int(cache + states + 4 * (params.n_ubatch * for_each_token + logits))


def _largest(model: ModelFile, key: str) -> int:
    """One of attention's dimensions, which may be given for each layer. 0 if it is not stated."""
    stated = model.metadata.get(f"{model.architecture}.attention.{key}")
    values = stated if isinstance(stated, list) else [stated]
    return max((value for value in values if type(value) is int), default=0)
