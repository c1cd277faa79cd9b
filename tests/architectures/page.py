"""Writes the table in docs/architectures.md: `cd tests && python -m architectures.page`."""

import re

from support import TESTS

from architectures.checks import checks_for
from architectures.matrix import MATRIX, Architecture

PAGE = TESTS.parent / "docs" / "architectures.md"
_TABLE = re.compile(r"^\| Architecture \|.*\n(?:\|.*\n)*", re.MULTILINE)
_HEADINGS = ["Architecture", "Kind", "Memory", "Checked", "Unsupported", "Run with real weights"]


def refreshed(page: str) -> str:
    rows = [_HEADINGS, ["---"] * len(_HEADINGS), *map(_cells, MATRIX.values())]
    page, count = _TABLE.subn("".join(f"| {' | '.join(row)} |\n" for row in rows), page)
    assert count == 1, "the page needs one table that starts with `| Architecture |`"
    return page


def _cells(architecture: Architecture) -> list[str]:
    supported = {
        "parts": architecture.edits_parts or architecture.memory == "none",
        "moving": architecture.moves_positions,
        "saving": architecture.saves,
        "input embeddings": not architecture.refuses_embeddings,
    }
    return [
        f"`{architecture.name}`",
        architecture.role,
        architecture.memory,
        ", ".join(checks_for(architecture)),
        ", ".join(name for name in supported if not supported[name]),
        architecture.real_weights or "no",
    ]


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text("utf-8")), "utf-8")
