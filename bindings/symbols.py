"""Gives the engine's exported functions names of our own.

On ELF systems the first definition of a name wins, so a stock llama.cpp loaded with RTLD_GLOBAL would
supply our libraries' functions. Symbol versions do not stop that (glibc lets an unversioned definition
satisfy them) and RTLD_DEEPBIND breaks replacement allocators. So every file is compiled with a header
that prefixes each exported name, and the linker hides whatever else is defined.
"""

import re
from pathlib import Path

PREFIX = "pyllama_"
_HEADERS = ("include/*.h", "src/*.h", "ggml/include/*.h", "ggml/src/*.h", "tools/mtmd/**/*.h")
_COMMENT_OR_DIRECTIVE = re.compile(r"//[^\n]*|/\*.*?\*/|^\s*#[^\n]*", re.DOTALL | re.MULTILINE)
_EXPORTED_FUNCTION = re.compile(
    r"\b(?:GGML|LLAMA|MTMD)_API\b(?:\s*\w*DEPRECATED\s*\()?[^;(){}]*?(\w+)\s*\("
)


def renaming_header(tree: Path) -> str:
    names: set[str] = set()
    for pattern in _HEADERS:
        for header in tree.glob(pattern):
            code = _COMMENT_OR_DIRECTIVE.sub("", header.read_text(encoding="utf-8"))
            names.update(_EXPORTED_FUNCTION.findall(code))
    return "".join(f"#define {name} {PREFIX}{name}\n" for name in sorted(names))
