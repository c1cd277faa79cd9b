"""A checkpoint's chat templates, from whichever of three files holds them."""

import re
from pathlib import Path

from pyllama.sources.importer.checkpoint import Checkpoint
from pyllama.sources.importer.plan import Metadata
from pyllama.sources.settings import Settings

_KEY = "tokenizer.chat_template"


def metadata(checkpoint: Checkpoint) -> Metadata:
    templates = {re.sub(r"[^A-Za-z0-9]", "_", k): v for k, v in _by_name(checkpoint).items() if v}
    found: Metadata = {_KEY: templates.pop("default")} if "default" in templates else {}
    if templates:
        found[f"{_KEY}s"] = sorted(templates)
    return found | {f"{_KEY}.{name}": template for name, template in templates.items()}


def _by_name(checkpoint: Checkpoint) -> dict[str, str]:
    if checkpoint.has("chat_template.jinja"):
        others = checkpoint.folder.glob("additional_chat_templates/*.jinja")
        names = sorted(f"{path.parent.name}/{path.name}" for path in others)
        named = {Path(name).stem: checkpoint.text(name) for name in names}
        return named | {"default": checkpoint.text("chat_template.jinja")}

    own_file = checkpoint.has("chat_template.json")
    given = checkpoint.settings("chat_template.json" if own_file else "tokenizer_config.json")
    if not isinstance(given.values.get("chat_template"), list):
        return {"default": given.get("chat_template", str, "")}
    entries = (Settings(dict(e), given.where) for e in given.get("chat_template", list))
    return {entry.get("name", str): entry.get("template", str) for entry in entries}
