"""Says what a move of the pin has left for its author to mend."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from bindings import ROOT, abi, vendor
from bindings.pin import Pin

_OUR_FOLDERS = ("bindings", "pyllama", "tests", "benchmarks", "examples", "docs")
_WRITTEN_BY_HAND = (".py", ".c", ".cpp", ".h", ".md")
# Windows allows 260 characters, and the folders of an installer or the cache take about half.
_LONGEST_PATH = 120


def lines(old: Pin, new: Pin, tree: Path, differences: Sequence[abi.Difference]) -> Iterator[str]:
    yield from map(str, differences)
    breaks = [difference for difference in differences if difference.breaks]
    yield f"{len(breaks)} of {len(differences)} differences break the ABI."
    if uses := list(_uses(set(_names_to_check(breaks)))):
        yield "These lines use what was removed or changed:"
        yield from uses
    if dropped := [name for name in old.paths if name not in new.paths]:
        yield f"This engine lacks these, so they have left `paths`: {', '.join(dropped)}"
    too_long = (name for name in new.files(tree) if len(name) > _LONGEST_PATH)
    if deep := sorted({"/".join(name.split("/")[:2]) for name in too_long}):
        yield f"Too deep for Windows, so narrow `paths` to leave them out: {', '.join(deep)}"
    if "sdist" not in new.origins:
        yield "No source distribution is named for it, so builds must reach upstream's repository."
    if (before := vendor.cached_tree(old)) != tree and before.exists():
        yield f'For every other change: git diff --no-index "{before}" "{tree}"'
    yield f"Pinned {new.stamp}."


def _names_to_check(breaks: Sequence[abi.Difference]) -> Iterator[str]:
    """A new size, offset or number in an enum needs only the next compile."""
    for difference in breaks:
        kind, name = difference.entry.split()
        owner, _, member = name.partition(".")
        if kind == "enum":
            if difference.new is None:
                yield member or owner
        elif kind != "struct" or _type(difference.old) != _type(difference.new):
            yield owner  # a field's own name, such as `type`, would be found everywhere


def _type(layout: str | None) -> str | None:
    return layout and re.sub(r"(offset|size) \d+", "", layout)


def _uses(names: set[str]) -> Iterator[str]:
    files = (file for folder in _OUR_FOLDERS for file in sorted((ROOT / folder).rglob("*")))
    for file in files:
        if file.suffix in _WRITTEN_BY_HAND:
            for number, line in enumerate(file.read_text(encoding="utf-8").split("\n"), 1):
                if used := sorted(names.intersection(re.findall(r"\w+", line))):
                    yield f"  {file.relative_to(ROOT).as_posix()}:{number}: {', '.join(used)}"
