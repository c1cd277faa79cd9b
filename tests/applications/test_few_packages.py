"""Chat needs only what the manual lists. ci/neighbours.sh repeats this with no others installed."""

import re
from importlib import metadata

from applications.few_packages import listed
from support import UPSTREAM, run_python
from tiny_models import tiny_model

HIDING = """
    import sys
    from applications.few_packages import listed, main, module_of

    kept = {"pyllama", *map(module_of, listed()["Chat"]), *sys.stdlib_module_names}

    class Hider:
        def find_spec(self, name, path, target=None):
            if path is None and name not in kept and not name.startswith("_sysconfigdata"):
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    for name in [name for name in sys.modules if name.split(".")[0] not in {*kept, "__main__"}]:
        del sys.modules[name]  # a .pth file may have imported it
    sys.meta_path.insert(0, Hider())
"""


def test_chat_needs_no_other_and_each_feature_names_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path))  # so that the file is tried too
    template = UPSTREAM / "models" / "templates" / "Qwen-Qwen3-0.6B.jinja"
    run_python(HIDING + "    main(*sys.argv[1:])", tiny_model("llama"), template)


def test_the_manual_places_every_dependency():
    needs = [need for need in metadata.requires("pyllama-cffi") if "extra ==" not in need]
    declared = {re.match(r"[\w-]+", need)[0] for need in needs}
    assert {package for packages in listed().values() for package in packages} == declared
