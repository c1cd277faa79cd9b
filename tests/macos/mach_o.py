"""What macOS' loader would read of a binary."""

import hashlib
import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import lief

ITSELF, ANYWHERE, FIRST_LOADED = "itself", "anywhere", "the first loaded"
_SPECIAL_ORDINALS = {0: ITSELF, -2: ANYWHERE, -3: FIRST_LOADED}
_CODE_DIRECTORY = b"\xfa\xde\x0c\x02"


@dataclass(frozen=True)
class Linkage:
    exports: set[str]
    imports: set[tuple[str, str]]
    """Each name, and where it is looked for."""
    needs: list[str]
    rpaths: list[str]
    install_name: str | None


def is_mach_o(path: Path) -> bool:
    return path.is_file() and lief.is_macho(str(path))


@cache
def parse(path: Path) -> lief.MachO.Binary:
    architectures = lief.MachO.parse(path)
    assert architectures.size == 1
    return architectures.take(lief.MachO.Header.CPU_TYPE.ARM64)


@cache
def linkage(path: Path) -> Linkage:
    binary = parse(path)
    identity = binary.get(lief.MachO.LoadCommand.TYPE.ID_DYLIB)
    install_name = identity and identity.name
    needs = [library.name for library in binary.libraries if library.name != install_name]
    places = _SPECIAL_ORDINALS | dict(enumerate(needs, 1))
    exports = (binary.dyld_exports_trie or binary.dyld_info).exports
    return Linkage(
        exports={export.symbol.name for export in exports},
        imports={
            (bind.symbol.name, FIRST_LOADED if _is_weak(bind) else places[bind.library_ordinal])
            for bind in binary.bindings
        },
        needs=needs,
        rpaths=[command.path for command in binary.rpaths],
        install_name=install_name,
    )


def _is_weak(bind: lief.MachO.BindingInfo) -> bool:
    """The modules' older format has a table of these, in place of an ordinal."""
    older = lief.MachO.DyldBindingInfo
    return isinstance(bind, older) and bind.binding_class == older.CLASS.WEAK


def is_signed(path: Path) -> bool:
    """Whether there is a signature, and it has the hash of each page before it."""
    if not (signature := parse(path).code_signature):
        return False
    content = path.read_bytes()
    code, blobs = content[: signature.data_offset], content[signature.data_offset :]
    directory = blobs[blobs.index(_CODE_DIRECTORY) :]
    start, page_bits = struct.unpack_from(">16xI19xB", directory)
    pages = (code[at : at + 2**page_bits] for at in range(0, len(code), 2**page_bits))
    return directory[start:].startswith(b"".join(hashlib.sha256(page).digest() for page in pages))
