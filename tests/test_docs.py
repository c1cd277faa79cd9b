"""The manual's examples run, and its links hold. `build.py lint` also checks their anchors."""

import re

import pytest
from support import TESTS, run_python

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), ROOT / "CONTRIBUTING.md"]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name_of)
def test_examples_run(page, tmp_path):
    """A page's examples build on one another, so they are one script."""
    script = "import sys; sys.stderr = sys.stdout\n" + "\n".join(examples(page)) + "\nprint('ran')"
    assert run_python(script, cwd=tmp_path, timeout=280).endswith("ran\n")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_written_page():
    readme, docs = PAGES[0].read_text("utf-8"), ROOT / "docs"
    written = {*docs.glob("*.md"), *docs.glob("guides/*.md")}
    listed = {ROOT / target for target in re.findall(r"\]\((docs/[^)#]+)", readme)}
    assert written - listed == {docs / "index.md", docs / "changelog.md"}  # it stands for those
