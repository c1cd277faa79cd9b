"""What a C compiler makes of a folder of headers. Nothing here looks at `ffi` or `lib`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from . import dwarf
from .toolchain import HEADERS, INCLUDES, build, preprocess, run_program

# For each declaration, such as "struct llama_batch", its facts, such as "size": "56".
Declarations = dict[str, dict[str, str]]

_POINTER = "pointer_to_"
_PROGRAM = r"""
static void text(const char *about, const char *value) { printf("%s\t%s\n", about, value); }
static void number(const char *about, long long value) { printf("%s\t%lld\n", about, value); }
#define SHOW(about, value) _Generic((value), char *: text, default: number)(about, value)
"""


@dataclass
class Reference:
    declarations: Declarations = field(default_factory=dict)
    required: set[str] = field(default_factory=set)  # those made by the five bound headers

    def declare(self, declaration: str, header: str, facts: dict[str, str]) -> None:
        self.declarations[declaration] = facts
        if header in HEADERS:
            self.required.add(declaration)

    def mismatches(self, bound: Declarations) -> list[str]:
        found = []
        for declaration in sorted(self.required | bound.keys()):
            if declaration not in bound:
                found.append(f"{declaration} is not bound")
            elif declaration not in self.declarations:
                found.append(f"{declaration} is not in the headers")
            else:
                found += _differences(
                    declaration, self.declarations[declaration], bound[declaration]
                )
        return found


def read(headers: Path, scratch: Path) -> Reference:
    reference = Reference()
    questions = [*_read_types(headers, scratch, reference), *_read_macros(headers, reference)]
    calls = "".join(f'SHOW("{name}\\t{fact}", {value});\n' for name, fact, value in questions)
    source = f"{INCLUDES}{_PROGRAM}int main(void) {{\n{calls}}}\n"
    for line in run_program(build(scratch / "measure", source, f"-I{headers}")).splitlines():
        declaration, fact, value = line.split("\t")
        reference.declarations[declaration][fact] = value
    return reference


def declared_functions(headers: Path, includes: str = INCLUDES) -> dict[str, str]:
    """Each function that `includes` brings in from `headers`, and the header that declares it."""
    pieces = re.split(r'^# \d+ "(.*)".*$', preprocess(includes, f"-I{headers}"), flags=re.MULTILINE)
    code: dict[str, str] = {}
    for file, text in zip(map(Path, pieces[1::2]), pieces[2::2], strict=True):
        # A macro from a system header, such as `bool`, splits a declaration into several pieces.
        if file.parent == headers:
            code[file.name] = code.get(file.name, "") + text
    return {name: header for header, text in code.items() for name in _function_names(text)}


def _function_names(code: str) -> Iterator[str]:
    code = re.sub(r'"[^"]*"', "", code)
    while "{" in code:
        code = re.sub(r"\{[^{}]*\}", "", code)
    for statement in code.split(";"):
        names = re.findall(r"\b([a-z]+_\w+)\s*\((?!\s*\*)", statement)
        if names and "typedef" not in statement.split():
            yield names[0]


def _read_types(headers: Path, scratch: Path, reference: Reference) -> Iterator[tuple[str, ...]]:
    """Declare the types and functions, and yield what a running program has to measure."""
    functions = declared_functions(headers)
    # A compiler describes a function's type only if something uses it.
    uses = "".join(f"__typeof__({name}) *{_POINTER}{name};\n" for name in functions)
    binary = build(scratch / "types.o", INCLUDES + uses, "-c", f"-I{headers}", *dwarf.FLAGS)
    for keyword, entry, header in dwarf.definitions(binary):
        name = dwarf.name(entry).removeprefix(_POINTER)
        if keyword == "variable" and name in functions:
            facts = {"type": dwarf.spell(dwarf.target(entry))}
            reference.declare(f"function {name}", functions[name], facts)
        elif (headers / header).is_file():
            yield from _read_type(keyword, entry, header, reference)


def _read_type(keyword: str, entry, header: str, reference: Reference) -> Iterator[tuple[str, ...]]:
    declaration, facts = f"{keyword} {dwarf.name(entry)}", {}
    reference.declare(declaration, header, facts)
    if keyword in ("typedef", "variable"):
        facts["type"] = dwarf.spell(dwarf.target(entry))
        return
    yield declaration, "size", f"sizeof({declaration})"
    yield declaration, "alignment", f"_Alignof({declaration})"
    if keyword == "enum":
        for member in map(dwarf.name, entry.iter_children()):
            yield declaration, member, member
    else:
        for path, member in dwarf.members(entry):
            facts[f"type of {path}"] = dwarf.spell(member)
            yield declaration, f"offset of {path}", f"offsetof({declaration}, {path})"


def _read_macros(headers: Path, reference: Reference) -> Iterator[tuple[str, ...]]:
    defined = preprocess(INCLUDES, "-dM", f"-I{headers}")
    values = dict(re.findall(r"^#define (\w+) (\S.*)", defined, flags=re.MULTILINE))
    for header in headers.glob("*.h"):
        for name in set(re.findall(r"#\s*define\s+(\w+)", header.read_text("utf-8"))) & set(values):
            # The other headers also have macros that expand to statements.
            is_constant = header.name in HEADERS or values[name].isdigit()
            if is_constant and not name.endswith("_API"):
                reference.declare(f"constant {name}", header.name, {})
                yield f"constant {name}", "value", name


def _differences(declaration: str, in_c: dict[str, str], bound: dict[str, str]) -> Iterator[str]:
    for fact in sorted(in_c.keys() | bound.keys()):
        expected, actual = in_c.get(fact, "missing"), bound.get(fact, "missing")
        if expected != actual:
            yield f"{declaration}: {fact} is {expected} in C and {actual} in Python"
