"""The generated files that are committed, so that a move of the pin is a readable diff."""

from pathlib import Path

from bindings import ROOT, abi, emit_stubs, headers

STUBS = ROOT / "pyllama" / "capi" / "_cffi.pyi"


def committed_files(tree: Path) -> dict[Path, str]:
    api = headers.parse(tree)
    return {abi.MANIFEST: abi.to_json(abi.measure(api, tree)), STUBS: emit_stubs.stubs(api)}
