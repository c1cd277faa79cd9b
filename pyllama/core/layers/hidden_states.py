"""Reads a text in a context of its own, and copies out what passes between the layers."""

from collections.abc import Sequence

import numpy as np

from pyllama._base import checks
from pyllama.capi import _native, ffi
from pyllama.core.context.executor import Executor
from pyllama.core.context.fitting import Blueprint
from pyllama.core.context.step import Run, Step
from pyllama.core.model import room
from pyllama.core.model.adapters import Blend
from pyllama.core.model.footprint import HOST
from pyllama.core.model.model import ModelFile
from pyllama.core.model.settings import ComputeSettings, ContextSettings
from pyllama.core.native.engine import Floats, Pointer
from pyllama.errors import InvalidArgumentError, UnsupportedError

# The engine drops from its last layers every token that gives no logits, so all must give them.
_STEP = 128

# The embeddings have no one name, and some models scale them or add to them. So they are taken where
# they enter the first layer's norm, if it starts with one.
_FIRST_NORM = ("attn_norm-0", True)
_OTHER_STARTS = {
    **dict.fromkeys(["lfm2", "lfm2moe", "lfm3"], ("model.layers.{}.operator_norm-0", True)),
    **dict.fromkeys(["olmo2", "exaone4"], ("embd", False)),
}
# Their "l_out" is a branch that has yet to be added to the residual.
_OTHER_OUTPUTS = dict.fromkeys(["nemotron_h", "nemotron_h_moe"], "nemotron_h_block_out")


class _Tapped(Blueprint):
    tap: _native.Tap

    def params(self, overrides: ContextSettings | None = None) -> Pointer:
        params, (callback, data) = super().params(overrides), self.tap.addresses()
        params.cb_eval = ffi.cast("ggml_backend_sched_eval_callback", callback)
        params.cb_eval_user_data = ffi.cast("void *", data)
        return params


def checked_layers(model: ModelFile, layers: object) -> list[int]:
    """Counted from 0, however they were given."""
    count = model.n_layer + 1
    given = range(count) if layers is None else checks.items("layers", layers, "a list of indices")
    if not given:
        raise InvalidArgumentError("layers is empty")
    return [checks.integer("each of layers", layer, -count, count - 1) % count for layer in given]


def read(
    model: ModelFile,
    tokens: list[int],
    layers: Sequence[int],
    adapters: Blend,
    settings: ComputeSettings,
) -> Floats:
    if not tokens:
        raise InvalidArgumentError("the text has no tokens")
    size = min(settings.get("n_ubatch", _STEP), len(tokens))
    needed = {HOST: 4 * len(layers) * (len(tokens) + size) * model.n_embd}
    room.require("these hidden states", needed, room.free_on([]), "Ask for fewer layers or tokens.")
    rows = np.empty((len(layers), size, model.n_embd), np.float32)
    states = np.empty((len(layers), len(tokens), model.n_embd), np.float32)

    computing = checks.part({"swa_full": False, **settings, "n_ubatch": size}, ContextSettings)
    length = len(tokens)
    blueprint = _Tapped(model, length, 1, length, computing)
    blueprint.tap = tap = _native.Tap([_source(model, layer) for layer in layers], rows)
    with Executor(blueprint) as executor, executor.lock:
        if not executor.traits.generates or executor.traits.has_encoder:
            raise UnsupportedError("hidden states need a decoder-only model: use an Embedder")
        executor.require_positions(0, length)
        for start in range(0, length, size := min(size, executor.traits.n_ubatch)):
            part = tokens[start : start + size]
            executor.check(step := Step([Run(0, part, len(part))], adapters))
            tap.begin(len(part))
            executor.run(step)
            _require_one_each(model, layers, tap.counts)
            states[:, start : start + size] = found = rows[:, : len(part)]
            if damage := executor.damage_in(found):
                raise damage
    return states


def _source(model: ModelFile, layer: int) -> tuple[str, bool]:
    if layer == 0:
        return _OTHER_STARTS.get(model.architecture, _FIRST_NORM)
    output = _OTHER_OUTPUTS.get(model.architecture, "l_out")
    return "result_norm" if layer == model.n_layer else f"{output}-{layer - 1}", False


def _require_one_each(model: ModelFile, layers: Sequence[int], counts: list[int]) -> None:
    if missing := [layer for layer, count in zip(layers, counts, strict=True) if count != 1]:
        raise UnsupportedError(
            f"the engine has no single row for each token at layers {missing} of a "
            f"{model.architecture} model: leave them out"
        )
