"""Emits the C++ source of the cffi module."""

import contextlib
import copy
import io
import re

import cffi
from pycparser import c_ast

from bindings.headers import INCLUDES, Api, Node, to_c, walk

MODULE = "pyllama.capi._cffi"
_ARGUMENT = re.compile(r"^(  [\w ]+ x\d+);$", re.MULTILINE)


def source(api: Api) -> str:
    builder = cffi.FFI()
    builder.cdef(_declarations(api) + "\nstatic const char *const _PYLLAMA_STAMP;")
    builder.set_source(MODULE, INCLUDES + '#include "guard.h"\n', source_extension=".cpp")
    output = io.StringIO()
    with contextlib.redirect_stdout(io.StringIO()):  # cffi announces the file that it writes
        builder.emit_c_code(output)  # type: ignore[arg-type]
    # cffi fills in only the fields that a dict names, and would leave the stack's bytes in the rest.
    return _ARGUMENT.sub(r"\1{};", output.getvalue())


def _declarations(api: Api) -> str:
    # Each `...` is a value that cffi asks of the compiler.
    lines = [f"#define {name} ..." for name in api.integers]
    lines += [f"static const char *const {name};" for name in api.strings]
    lines += [
        f"enum {name} {{ {', '.join(members)}, ... }};" for name, members in api.enums.items()
    ]
    nodes = [*api.typedefs.values(), *map(_open_bounds, api.structs.values())]
    return "\n".join(lines + [f"{to_c(node)};" for node in (*nodes, *api.functions.values())])


def _open_bounds(struct: Node) -> Node:
    """cffi cannot evaluate `sizeof` in an array's bound."""
    struct = copy.deepcopy(struct)
    for node in walk(struct):
        if isinstance(node, c_ast.ArrayDecl) and "sizeof" in to_c(node.dim):
            node.dim = c_ast.ID("...")
    return struct
