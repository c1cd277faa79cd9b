"""A LoRA as PEFT saves it, read with no torch."""

import re
from collections import defaultdict
from collections.abc import Iterator

import xxhash

from pyllama._base.progress import Progress
from pyllama.core.model.adapters import Base
from pyllama.core.model.files.weight_files import digest_of
from pyllama.core.model.model import ModelFile
from pyllama.errors import ModelError, UnsupportedError
from pyllama.sources.adapters import experts, modules, places, saved_tables
from pyllama.sources.adapters.deltas import Delta
from pyllama.sources.adapters.peft_config import MERGE, LoraConfig
from pyllama.sources.importer import safetensors
from pyllama.sources.importer.plan import PlannedTensor
from pyllama.sources.importer.safetensors import StoredTensor, to_float32
from pyllama.sources.origin import Origin
from pyllama.sources.settings import Settings

_WEIGHTS = "adapter_model.safetensors"
_PICKLE = "adapter_model.bin"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<side>[AB])(\.default)?(\.weight)?")
_WHOLE_WEIGHT = re.compile(r"(\.base_layer)?\.weight$")


class Saved:
    """Making one checks all that it can without the weights, and then fetches those."""

    def __init__(self, origin: Origin, config: str, model: Base, progress: Progress) -> None:
        self._label, self._model, self._base = origin.label, model, model.header
        file = origin.fetch([config], False) / config
        self._config = LoraConfig(Settings.read(file, f"{origin.label}/{config}"))
        if places.family(self._base) not in modules.FAMILIES:
            raise UnsupportedError(
                f"{origin.label} is a PEFT adapter, and those are not supported for the "
                f"architecture {self._base.architecture}. {MERGE}"
            )
        if _WEIGHTS not in origin.names:
            pickled = f": {_PICKLE} is a PyTorch pickle, so save it again with PEFT"
            raise ModelError(
                f"{origin.label} has no {_WEIGHTS}{pickled * (_PICKLE in origin.names)}"
            )
        self.folder = origin.fetch([_WEIGHTS], progress)
        self._pairs: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        self._tables: list[tuple[str, StoredTensor, str]] = []
        stored = safetensors.read_header(self.folder / _WEIGHTS, f"{origin.label}/{_WEIGHTS}")
        for name, tensor in sorted(stored.items()):
            self._take(name.removeprefix(_PREFIX), tensor)

    def digest(self) -> str:
        """Of what decides the result, so that a moved folder or a tidied config is the same adapter."""
        scales = [self._config.scale(self._target(module)) for module in self._pairs]
        return xxhash.xxh3_128_hexdigest(repr((digest_of(self.folder / _WEIGHTS), scales)).encode())

    def require_same_tables(self, model: ModelFile) -> None:
        for name, tensor, table in self._tables:
            if difference := saved_tables.difference(tensor, model, table):
                raise self._refusal(f"it replaces {name}, which {difference}")

    def deltas(self) -> list[Delta]:
        if found := [delta for module in self._pairs for delta in self._deltas_of(module)]:
            return found
        raise ModelError(f"{self._label}/{_WEIGHTS} holds no LoRA weights for a language model")

    def _take(self, name: str, tensor: StoredTensor) -> None:
        if not tensor.is_readable:
            raise ModelError(
                f"{self._label}: {name} is {tensor.dtype}, and only F32, F16 and BF16 can be read"
            )
        if factor := _FACTOR.fullmatch(name):
            self._pairs[factor["module"]][factor["side"]] = tensor
            return
        if name.endswith(".bias"):
            raise self._refusal(f"it replaces the bias {name}")
        # PEFT saves the embeddings and the head whole beside a LoRA of either, changed or not.
        tables = modules.projections(_WHOLE_WEIGHT.sub("", name))
        if tables not in ([places.TABLE], [places.HEAD]):
            raise self._refusal(f"{name} is no factor of a LoRA")
        self._tables.append((name, tensor, tables[0]))

    def _target(self, module: str) -> str:
        """What the config calls it."""
        a, b = (self._pairs[module][side].shape for side in "AB")
        return experts.parameter(self._base, module, a, b) or self._config.target(module)

    def _deltas_of(self, module: str) -> Iterator[Delta]:
        if lacking := {"A", "B"} - self._pairs[module].keys():
            raise ModelError(f"{self._label} is damaged: {module} has no lora_{min(lacking)}")
        a, b = (self._pairs[module][side] for side in "AB")
        if experts.is_stack(module):
            self._config.require_usual_stacks()
        target, expert = self._target(module), modules.expert(module)
        names = modules.projections(target.removesuffix(".weight"))
        parts = {name: place for name in names if (place := places.find(self._base, name))}
        obstacle = self._obstacle(names)
        if obstacle or len(parts) < len(names):
            # What training never reached, as a vision tower on text, is zero and changes nothing.
            if not all(to_float32(factor.read()).any() for factor in (b, a)):
                return
            if obstacle:
                raise self._refusal(f"it changes {module}, {obstacle}")
            raise self._misfit(f"there is no place for {module}")
        first, rank = parts[names[0]], self._config.rank(target)
        if (expert or 0) >= first.experts:
            raise self._misfit(f"there is no place for {module}")
        is_packed = first.experts > 1 and expert is None
        columns = rank * first.experts if is_packed else rank
        wanted = (columns, first.inputs), (sum(place.outputs for place in parts.values()), columns)
        if (a.shape, b.shape) != wanted:
            raise self._misfit(
                f"the factors of {module} have the shapes {a.shape} and {b.shape}, "
                f"but the model and a rank of {rank} imply {wanted[0]} and {wanted[1]}"
            )
        where, scale = f"{self._label}: {module}", self._config.scale(target)
        shared = _taken(f"{where}.lora_A", a, modules.input_order(self._base, first), axis=1)
        shared = experts.unpacked_a(shared, first.experts) if is_packed else shared
        orders = modules.output_orders(self._base, module, parts)
        for place, rows in zip(parts.values(), orders, strict=True):
            own = _taken(f"{where}.lora_B", b, rows, axis=0)
            own = experts.unpacked_b(own, first.experts) if is_packed else own
            own = experts.weighted(self._base, place, own, expert)
            yield Delta(place, shared, own, scale, expert)

    def _obstacle(self, projections: list[str]) -> str | None:
        if not projections:
            return "to which the engine cannot apply a LoRA"
        if projections[0] not in (places.TABLE, places.HEAD):
            return None
        if places.HEAD not in self._base.tensors:
            return "and this model has one tensor for its embeddings and its head"
        return "with ensure_weight_tying" if self._config.ties_tables else None

    def _refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{self._label} is not supported: {reason}. {MERGE}")

    def _misfit(self, reason: str) -> ModelError:
        trained = f". It was trained on {name}" if (name := self._config.base_name) else ""
        return ModelError(f"{self._label} does not fit {self._model.name}: {reason}{trained}")


def _taken(name: str, stored: StoredTensor, order: modules.Order, axis: int) -> PlannedTensor:
    shape = (*stored.shape[:axis], len(order), *stored.shape[axis + 1 :])
    return PlannedTensor(name, shape, lambda: to_float32(stored.read()).take(order, axis))
