"""Pieces that every family builds its plan from."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from pyllama.sources.importer.plan import Metadata, Rule
from pyllama.sources.settings import Settings

_MOST_LAYERS = 512  # the engine aborts on more


def layer_count(config: Settings, key: str, default: int | None = None) -> int:
    if (layers := config.count(key, default)) > _MOST_LAYERS:
        raise config.error(f"it has {layers} layers, and the limit is {_MOST_LAYERS}")
    return layers


def require(config: Settings, key: str, usual: object, *others: object) -> None:
    """Refuse a setting that the engine would ignore. An absent one has its usual value."""
    allowed = (usual, *others)
    if key in config and (value := config.values[key]) not in allowed:
        choices = " or ".join(map(str, allowed))
        raise config.error(f"{key} is {value}, which cannot be imported, only {choices}")


def require_even_heads(config: Settings, width: int, heads: int) -> None:
    if width % heads:
        raise config.error(f"its {heads} attention heads do not fit its width of {width}")


def metadata(architecture: str, values: Metadata) -> Metadata:
    prefixed = {f"{architecture}.{key}": value for key, value in values.items()}
    return {"general.architecture": architecture, **prefixed}


def with_bias(source: str, target: str, *shape: int) -> list[Rule]:
    """A linear layer or a layer norm."""
    return [
        Rule(f"{source}.weight", f"{target}.weight", shape),
        Rule(f"{source}.bias", f"{target}.bias", shape[:1]),
    ]


def repeated(layer: Iterable[Rule], count: int, source: str, target: str = "blk") -> Iterator[Rule]:
    """The rules for `count` layers, from those for one, whose names are relative to it."""
    for n in range(count):
        for rule in layer:
            yield replace(
                rule, source=f"{source}.{n}.{rule.source}", target=f"{target}.{n}.{rule.target}"
            )
