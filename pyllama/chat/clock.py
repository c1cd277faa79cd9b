"""Shows a template a time of the caller's choosing. The engine always reads the system's clock."""

from datetime import datetime

_CODES = "aAbBcdHIjmMpSUwWxXyYzZ"
_COMPOUNDS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y"}
_PERCENT = "\ufdef"  # stands for a literal one while the codes are replaced

_MACRO = (
    "{% macro strftime_now(format) %}{% set shown = namespace(text=format) %}"
    "{% for pair in pyllama_clock or [] %}"
    "{% set shown.text = shown.text.replace(pair[0], pair[1]) %}"
    "{% endfor %}{{ shown.text }}{% endmacro %}{{ '' }}"
)


def stopped(source: str) -> str:
    """A template whose `strftime_now` reads `variables`."""
    return _MACRO + source if "strftime_now" in source else source


def variables(now: datetime) -> dict[str, object]:
    shown = {f"%{code}": now.strftime(f"%{code}") for code in _CODES}
    unpadded = {f"%-{code}": str(int(shown[f"%{code}"])) for code in "dHIjmMS"}
    codes = {"%%": _PERCENT, **_COMPOUNDS, **shown, **unpadded, "%e": f"{now.day:2}", _PERCENT: "%"}
    return {
        "pyllama_clock": list(codes.items()),
        "datetime": now.strftime("%b %d %Y"),  # these two are the engine's own
        "date_string": now.strftime("%d %b %Y"),
    }
