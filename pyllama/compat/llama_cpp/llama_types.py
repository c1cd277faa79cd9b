"""The names with which programs annotate requests and results. Each stands for a plain dict."""

from typing import Any

Json = dict[str, Any]
PREFIXES = ("ChatCompletion", "Completion", "Create", "Embedding")


def __getattr__(name: str) -> Any:
    if not name.startswith(PREFIXES):
        raise AttributeError(f"llama_cpp.llama_types has no {name}")
    return Json
