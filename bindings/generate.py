"""The generated files that are committed, so that a move of the pin is a readable diff."""

from pathlib import Path

from bindings import ROOT, abi, emit_stubs, environment, headers

STUBS = ROOT / "pyllama" / "capi" / "_cffi.pyi"


def committed_files(tree: Path) -> dict[Path, str]:
    api = headers.parse(tree)
    return {abi.MANIFEST: abi.to_json(abi.measure(api, tree)), STUBS: emit_stubs.stubs(api)}


def write(files: dict[Path, str]) -> None:
    for path, text in files.items():
        path.write_text(text, encoding="utf-8", newline="\n")
        environment.announce(f"Wrote {path.relative_to(ROOT)}")
