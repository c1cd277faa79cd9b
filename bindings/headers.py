"""Reads the engine's headers into the declarations that `pyllama.capi` exposes."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pycparser import CParser, c_ast, c_generator

from bindings import BuildError, compiler

INCLUDE_FOLDERS = ("include", "ggml/include", "tools/mtmd")
HEADERS = ("llama.h", "gguf.h", "mtmd.h", "mtmd-helper.h", "ggml-backend.h")
INCLUDES = "".join(f'#include "{name}"\n' for name in HEADERS)

# ggml.h is a whole tensor library. These are what a caller of the headers above needs from it.
FROM_GGML = frozenset(
    """
    ggml_version ggml_commit ggml_init ggml_free ggml_new_tensor ggml_get_name ggml_set_name
    ggml_nbytes ggml_nelements ggml_type_name ggml_type_size ggml_blck_size ggml_row_size
    ggml_threadpool_params_default GGML_MAX_DIMS GGML_MAX_N_THREADS
    """.split()  # noqa: SIM905
)

# cffi knows these by name, so the parser only has to learn that they are types.
STANDARD_TYPES = (
    *("size_t", "bool", "FILE"),
    *(f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_STANDARD_HEADERS = ("stddef.h", "stdint.h", "stdio.h", "stdbool.h")

_LINE_MARKER = re.compile(r'# \d+ "(.*)"')
_OBJECT_MACRO = re.compile(r"#define (\w+) +(\S.*)")
_DEPRECATION = re.compile(r'(\w+)\s*\([^;()]*\)\s*__attribute__\(\(deprecated\("(.*?)"\)\)\)')
_ATTRIBUTE = re.compile(r'__attribute__\s*\(\((?:"[^"]*"|[^()"]|\((?:"[^"]*"|[^()"])*\))*\)\)')

Node = Any  # pycparser's tree is untyped


@dataclass
class Api:
    """Declarations by name, in the headers' order."""

    functions: dict[str, Node] = field(default_factory=dict)
    typedefs: dict[str, Node] = field(default_factory=dict)
    structs: dict[str, Node] = field(default_factory=dict)  # those with a body
    enums: dict[str, list[str]] = field(default_factory=dict)
    integers: list[str] = field(default_factory=list)
    strings: list[str] = field(default_factory=list)
    deprecations: dict[str, str] = field(default_factory=dict)


def include_flags(tree: Path) -> list[str]:
    return [f"-I{tree / folder}" for folder in INCLUDE_FOLDERS]


def parse(tree: Path) -> Api:
    code, macros = _preprocess(tree)
    prelude = "".join(f"typedef int {name};\n" for name in STANDARD_TYPES)
    declarations = CParser().parse(prelude + _ATTRIBUTE.sub("", code)).ext[len(STANDARD_TYPES) :]

    api = Api()
    for name, value in macros.items():
        (api.strings if value.startswith('"') else api.integers).append(name)
    needed = _needed_types(declarations)
    for declaration in declarations:
        _collect(declaration, needed, api)
    hints = dict(_DEPRECATION.findall(code))
    api.deprecations = {name: hints[name] for name in api.functions if name in hints}
    return api


def to_c(node: Node) -> str:
    return " ".join(c_generator.CGenerator().visit(node).split())


def fields(struct: Node) -> Iterator[Node]:
    """A struct's members, with those of anonymous unions in their place."""
    for member in struct.decls:
        yield from [member] if member.name else fields(member.type)


def parameters(function: Node) -> list[Node]:
    declared = function.args.params if function.args else []
    return [parameter for parameter in declared if to_c(parameter) != "void"]


def walk(node: Node) -> Iterator[Node]:
    yield node
    for child in node:
        yield from walk(child)


def _preprocess(tree: Path) -> tuple[str, dict[str, str]]:
    """The headers as plain C, and the constants that they define."""
    if not (tree / "include" / "llama.h").is_file():
        raise BuildError(f"{tree} is not a llama.cpp tree: it has no include/llama.h.")
    with tempfile.TemporaryDirectory() as empty:
        for name in _STANDARD_HEADERS:
            Path(empty, name).touch()
        # __GNUC__ makes the headers spell out their deprecations.
        flags = ["-E", "-dD", "-nostdinc", "-undef", "-w", "-D__GNUC__=4", f"-I{empty}"]
        command = [*compiler.c_compiler(), *flags, *include_flags(tree), "-x", "c", "-"]
        output = compiler.run([*command], INCLUDES)

    code, macros, header = [], {}, ""
    for line in output.splitlines():
        if marker := _LINE_MARKER.match(line):
            header = Path(marker[1]).name
            code.append(f'# 1 "{header}"')
        elif macro := _OBJECT_MACRO.match(line):
            if (header in HEADERS or macro[1] in FROM_GGML) and not macro[1].endswith("_API"):
                macros[macro[1]] = macro[2]
        elif not line.startswith("#"):
            code.append(line)
    return "\n".join(code), macros


def _is_exposed(declaration: Node) -> bool:
    return declaration.coord.file in HEADERS or declaration.name in FROM_GGML


def _needed_types(declarations: list[Node]) -> set[str]:
    """Every type that an exposed declaration reaches. Tags are spelled `struct name`."""
    definitions: dict[str, Node] = {}
    for declaration in declarations:
        if isinstance(declaration, c_ast.Typedef):
            definitions[declaration.name] = declaration
        definitions.update({_tag(node): node for node in walk(declaration) if _has_body(node)})

    needed: set[str] = set()
    pending = [declaration for declaration in declarations if _is_exposed(declaration)]
    while pending:
        for node in walk(pending.pop()):
            for name in set(_type_names(node)) - needed:
                needed.add(name)
                pending += [definitions[name]] if name in definitions else []
    return needed


def _type_names(node: Node) -> list[str]:
    if isinstance(node, c_ast.IdentifierType):
        return list(node.names)
    if isinstance(node, c_ast.Typedef):
        return [node.name]
    return [_tag(node)] if isinstance(node, c_ast.Struct | c_ast.Enum) else []


def _tag(node: Node) -> str:
    return f"{type(node).__name__.lower()} {node.name}"


def _has_body(node: Node) -> bool:
    """Whether `node` defines a tag. A nameless struct stays inside whatever declares it."""
    if isinstance(node, c_ast.Struct):
        return bool(node.name and node.decls)
    return isinstance(node, c_ast.Enum) and bool(node.name and node.values)


def _collect(declaration: Node, needed: set[str], api: Api) -> None:
    for node in walk(declaration):
        if _has_body(node) and _tag(node) in needed:
            if isinstance(node, c_ast.Enum):
                api.enums[node.name] = [member.name for member in node.values.enumerators]
            else:
                api.structs[node.name] = c_ast.Struct(node.name, node.decls)
                node.decls = None  # `typedef struct x {...} x` becomes a struct and a typedef
    if isinstance(declaration, c_ast.Typedef):
        if declaration.name in needed:
            api.typedefs[declaration.name] = declaration
    elif isinstance(declaration.type, c_ast.FuncDecl) and _is_exposed(declaration):
        declaration.storage = []
        api.functions[declaration.name] = declaration
