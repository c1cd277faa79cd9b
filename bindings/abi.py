"""The ABI manifest: one entry for each signature, size, offset and value, and how two differ."""

import copy
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pycparser import c_ast

from bindings import ROOT, compiler, headers
from bindings.headers import Api, Node

MANIFEST = ROOT / "bindings" / "abi.json"

Manifest = dict[str, str]


def measure(api: Api, tree: Path) -> Manifest:
    """Describe `api`, with the numbers that the C compiler gives for the headers in `tree`."""
    manifest = {f"function {name}": _type_of(node) for name, node in api.functions.items()}
    manifest |= {f"deprecated {name}": hint for name, hint in api.deprecations.items()}
    manifest |= {f"typedef {name}": _type_of(node) for name, node in api.typedefs.items()}
    with tempfile.TemporaryDirectory() as scratch:
        probe = Path(scratch, "probe.exe")  # Windows needs the suffix, and others do not mind
        flags = [*headers.include_flags(tree), "-w", "-x", "c", "-"]
        compiler.run([*compiler.c_compiler(), *flags, "-o", probe], _probe_source(api))
        for line in compiler.run([probe]).splitlines():
            entry, manifest[entry] = line.split("\t")
    return dict(sorted(manifest.items()))


def read() -> Manifest:
    manifest: Manifest = json.loads(MANIFEST.read_text(encoding="utf-8"))
    return manifest


def to_json(manifest: Manifest) -> str:
    return json.dumps(manifest, indent=0) + "\n"


@dataclass(frozen=True)
class Difference:
    entry: str
    old: str | None
    new: str | None

    @property
    def breaks(self) -> bool:
        return self.old is not None and not self.entry.startswith("deprecated ")

    def __str__(self) -> str:
        if self.old is None:
            return f"added    {self.entry}: {self.new}"
        if self.new is None:
            return f"removed  {self.entry}: {self.old}"
        return f"changed  {self.entry}: {self.old} -> {self.new}"


def compare(old: Manifest, new: Manifest) -> list[Difference]:
    entries = sorted(old.keys() | new.keys())
    differences = (Difference(entry, old.get(entry), new.get(entry)) for entry in entries)
    return [difference for difference in differences if difference.old != difference.new]


def _type_of(declaration: Node) -> str:
    """The declared type without any names, since renaming a parameter breaks nothing."""
    declared = copy.deepcopy(declaration.type)
    for node in headers.walk(declared):
        if isinstance(node, c_ast.TypeDecl):
            node.declname = None
    return headers.to_c(c_ast.Typename(None, [], None, declared))


def _members(struct: Node, prefix: str = "") -> Iterator[tuple[str, Node]]:
    for member in headers.fields(struct):
        inner = member.type.type
        if isinstance(inner, c_ast.Struct) and inner.name is None:
            yield from _members(inner, f"{prefix}{member.name}.")
        else:
            yield prefix + member.name, member


def _probe_source(api: Api) -> str:
    lines = []

    def report(entry: str, template: str, *values: str) -> None:
        lines.append(f'printf("{entry}\\t{template}\\n", {", ".join(values)});')

    for name in api.integers:
        report(f"constant {name}", "%lld", f"(long long)({name})")
    for name in api.strings:
        report(f"constant {name}", "%s", name)
    for name, members in api.enums.items():
        report(f"enum {name}", "size %zu", f"sizeof(enum {name})")
        for member in members:
            report(f"enum {name}.{member}", "%lld", f"(long long){member}")
    for name, struct in api.structs.items():
        report(f"struct {name}", "size %zu", f"sizeof(struct {name})")
        for path, member in _members(struct):
            report(
                f"struct {name}.{path}",
                f"{_type_of(member)}, offset %zu, size %zu",
                f"offsetof(struct {name}, {path})",
                f"sizeof(((struct {name} *)0)->{path})",
            )
    return headers.INCLUDES + "int main(void) {\n" + "\n".join(lines) + "\n}\n"
