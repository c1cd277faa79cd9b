"""Opening or inspecting a model by any of its names."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pyllama._base import checks
from pyllama._base.progress import Progress
from pyllama.core.context.inspection import Extra, InspectSettings, ModelInfo
from pyllama.core.layers import hidden_states
from pyllama.core.media.needs import ProjectorFile, ProjectorSettings
from pyllama.core.model.adapters import Adapters, blend, scaled
from pyllama.core.model.footprint import HOST, Needs
from pyllama.core.model.model import ModelFile
from pyllama.core.model.placement import Placement
from pyllama.core.model.settings import ComputeSettings, ModelSettings
from pyllama.core.native.engine import Floats
from pyllama.errors import InvalidArgumentError
from pyllama.sources import Source, resolve, resolve_projector
from pyllama.sources.adapters.opening import DefaultAdapters, weight_bytes, with_scales

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Model(ModelFile):
    """Weights and a vocabulary. Any number of contexts, `LLM`s and threads may share one.

    The first load of a file reads all of it, for the digest by which states know the weights. A loaded
    file may be renamed, replaced or deleted, but not overwritten.

    Args:
        source: A GGUF file, a folder, or `"org/repo[:QUANT]"`.
        progress: True for a bar, or a function of the fraction done.
        **settings: See `ModelSettings`.

    Raises:
        ModelError: It cannot be found, fetched or loaded.
        BackendError: A device is missing, or there is not enough memory.
    """

    def __init__(
        self, source: Source, *, progress: Progress = False, **settings: "Unpack[ModelSettings]"
    ) -> None:
        # Before a download that may take an hour.
        Placement(checks.checked(settings, ModelSettings, beside=["progress"]))
        super().__init__(resolve(source, progress=progress), progress=progress, **settings)

    def hidden_states(
        self,
        text: str | Iterable[int],
        layers: Iterable[int] | None = None,
        *,
        adapters: Adapters | None = None,
        **settings: "Unpack[ComputeSettings]",
    ) -> Floats:
        """Give what passes between the layers, as float32 of shape `(layers, tokens, n_embd)`.

        They are numbered as in transformers: 0 enters the first layer, `i` leaves the `i`th, and
        `n_layer` leaves the last and has been through the final norm. Each call reads the text in a
        context of its own, so threads and `LLM`s may use the model meanwhile.

        Args:
            text: A str, which is tokenized by `vocab.encode`, or token ids.
            layers: Which to give, in that order: by default all. A negative one counts from the end.
            adapters: As for a request. Those of an `LLM` do not apply unless you pass them.
            **settings: See `ComputeSettings`. Here `n_ubatch` defaults to 128, and `swa_full` to False.

        Raises:
            UnsupportedError: The model is not decoder-only, or the engine does not show such a layer.
            BackendError: There is not enough memory.
            ContextFullError: The model has learned positions, and the text is longer than those.

        Example:
            ```python
            first, last = model.hidden_states("The tide turned.", [1, -1])
            assert last.shape[1] == model.n_embd
            ```
        """
        checked = checks.checked(settings, ComputeSettings, beside=["layers", "adapters"])
        ids = self.vocab.encode(text) if isinstance(text, str) else text
        tokens = checks.token_ids("text", ids, len(self.vocab), "a str or token ids")
        changes = blend(self, {} if adapters is None else scaled("adapters", adapters))
        wanted = hidden_states.checked_layers(self, layers)
        return hidden_states.read(self, tokens, wanted, changes, checked)


def inspect(
    source: Source,
    *,
    n_ctx: int | None = None,
    n_seq: int = 1,
    cache_tokens: int | None = None,
    adapters: DefaultAdapters | None = None,
    projector: Source | bool | None = None,
    progress: Progress = False,
    **settings: "Unpack[InspectSettings]",
) -> ModelInfo:
    """Tell what a model is, and what it would take with a `Context`, without reading its weights.

    For an `LLM`, pass its `parallel` as `n_seq`, its `cache_tokens`, and `swa_full=False`. For an
    encoder, pass `pooling`, and its `n_ctx` as `n_ubatch` too.

    Args:
        source: As for `Model`, as is `progress`.
        n_ctx: As for `Context`, as are `n_seq` and `cache_tokens`.
        adapters: As for `LLM`. They are fetched, and count among the weights in `memory`.
        projector: A source, or True for the model's own if it has one. It is fetched, and counts in
            `memory` with the scratch space for its largest image.
        **settings: `ModelSettings` and `ContextSettings`.

    Raises:
        ModelError: The file, an adapter or the projector cannot be found, fetched or read.
        UnsupportedError: An adapter does more than the engine can honour.

    Example:
        ```python
        info = pl.inspect("HuggingFaceTB/SmolLM2-135M-Instruct", n_ctx=8192, cache_type="q8_0")
        print(info.quantization, info.memory.total // 2**20, "MiB")
        ```
    """
    checked = checks.checked(settings, InspectSettings, beside=checks.keywords_of(inspect))
    changes = with_scales(adapters)
    path = resolve(source, progress=progress).absolute()
    extras: list[Extra] = [
        partial(_with_layers, weight_bytes(each, path, progress)) for each, _ in changes
    ]
    if projector:
        if projector is True:
            found = resolve_projector(source, progress=progress)
        else:
            found = named_projector(projector, progress)
        if found:
            extras.append(partial(_with_projector, found, trial=checked.get("trial", True)))
    return ModelInfo(path, n_ctx, n_seq, cache_tokens, checked, extras)


def named_projector(source: Source, progress: Progress = False) -> Path:
    """The projector that belongs to `source`, or else its own file, whatever that is called."""
    return resolve_projector(source, progress=progress) or resolve(source, progress=progress)


def _with_layers(size: int, shares: Mapping[str, float]) -> Needs:
    """An adapter's tensors are copied to the devices of the layers that they change."""
    return Needs(copied=Counter({device: round(size * share) for device, share in shares.items()}))


def _with_projector(path: Path, shares: Mapping[str, float], *, trial: bool) -> Needs:
    file = ProjectorFile(path)
    memory = file.needs(ProjectorSettings(gpu=len(shares) > 1), trial=trial).memory
    device = max(memory, key=memory.__getitem__, default=HOST)
    weights = Counter({device: file.header.weight_bytes})
    return Needs(copied=weights, compute=Counter(memory) - weights)


def opened(
    source: Source | Model, settings: Mapping[str, object], progress: Progress, owned: ExitStack
) -> Model:
    """A model opened here is closed with `owned`. One that was passed in is only borrowed."""
    own = checks.part(settings, ModelSettings)
    if not isinstance(source, Model):
        return owned.enter_context(Model(source, progress=progress, **own))
    if own:
        raise InvalidArgumentError(f"{min(own)} must be given when the Model is loaded")
    return source
