"""Writes the option tables of docs/from-javascript.md. Run it after changing an option."""

import itertools
import re
from pathlib import Path

from pyllama.compat.conversion import TABLES

PAGE = Path(__file__).parents[2] / "docs" / "from-javascript.md"


def table(options):
    lines = ["| JavaScript | pyllama |", "|---|---|"]
    for ours, group in itertools.groupby(options, lambda option: option.ours):
        lines.append(f"| {', '.join(f'`{option.name}`' for option in group)} | {ours} |")
    return "\n".join(lines)


def updated(text):
    return re.sub(
        r"<!-- (load|completion) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n\n{table(TABLES[found[1]].values())}\n\n<!-- end -->",
        text,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
