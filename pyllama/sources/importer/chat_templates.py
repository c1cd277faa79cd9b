"""A safetensors model's chat templates, from whichever of three files holds them."""

import re
from pathlib import Path

from pyllama.sources.importer.plan import Metadata
from pyllama.sources.importer.safetensors_model import SafetensorsModel
from pyllama.sources.settings import Settings

_KEY = "tokenizer.chat_template"


def metadata(saved: SafetensorsModel) -> Metadata:
    templates = {re.sub(r"[^A-Za-z0-9]", "_", k): v for k, v in _by_name(saved).items() if v}
    found: Metadata = {_KEY: templates.pop("default")} if "default" in templates else {}
    if templates:
        found[f"{_KEY}s"] = sorted(templates)
    return found | {f"{_KEY}.{name}": template for name, template in templates.items()}


def _by_name(saved: SafetensorsModel) -> dict[str, str]:
    if saved.has("chat_template.jinja"):
        others = saved.folder.glob("additional_chat_templates/*.jinja")
        names = sorted(f"{path.parent.name}/{path.name}" for path in others)
        named = {Path(name).stem: saved.text(name) for name in names}
        return named | {"default": saved.text("chat_template.jinja")}

    own_file = saved.has("chat_template.json")
    given = saved.settings("chat_template.json" if own_file else "tokenizer_config.json")
    if not isinstance(given.values.get("chat_template"), list):
        return {"default": given.get("chat_template", str, "")}
    entries = (Settings(dict(e), given.where) for e in given.get("chat_template", list))
    return {entry.get("name", str): entry.get("template", str) for entry in entries}
