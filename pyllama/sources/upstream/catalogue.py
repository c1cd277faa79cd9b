"""The architectures that upstream's converter knows, read from its source: importing it needs torch."""

import ast
from functools import cache

from pyllama.core.native import engine
from pyllama.sources import architectures
from pyllama.sources.settings import Settings


def has_model(config: Settings) -> bool:
    return not _names(config).isdisjoint(_table("TEXT_MODEL_MAP"))


def has_projector(config: Settings) -> bool:
    return not _names(config).isdisjoint(_table("MMPROJ_MODEL_MAP"))


def _names(config: Settings) -> set[str]:
    """A multimodal safetensors model may be known by the architecture of one of its parts."""
    parts = (Settings(part, config.where) for part in config.values.values() if type(part) is dict)
    inner = (architectures.name(part) for part in parts if "architectures" in part)
    return {architectures.name(config), *inner}


@cache
def _table(name: str) -> frozenset[str]:
    source = (engine.CONVERTER_DIR / "conversion" / "__init__.py").read_text(encoding="utf-8")
    tables = {
        ast.unparse(node.target): node.value
        for node in ast.parse(source).body
        if isinstance(node, ast.AnnAssign) and node.value
    }
    return frozenset(ast.literal_eval(tables[name]))
