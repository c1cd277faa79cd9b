"""The types that a compiler saw, read from the debug information of its output."""

import inspect
import io
import struct
from collections.abc import Iterator
from pathlib import Path

from elftools.dwarf.die import DIE
from elftools.dwarf.dwarfinfo import DebugSectionDescriptor, DwarfConfig, DWARFInfo
from elftools.elf.elffile import ELFFile

from .toolchain import IS_WINDOWS

FLAGS = ("-gdwarf-4", "-fno-eliminate-unused-debug-types")
if IS_WINDOWS:  # or zig adds Microsoft's format too, and names the nameless structs
    FLAGS += ("-gdwarf32",)
KEYWORDS = {
    "DW_TAG_structure_type": "struct",
    "DW_TAG_union_type": "union",
    "DW_TAG_enumeration_type": "enum",
    "DW_TAG_typedef": "typedef",
    "DW_TAG_variable": "variable",
}
_ENCODINGS = {2: "bool", 4: "float", 5: "int", 6: "int", 7: "uint", 8: "uint"}
_TRANSPARENT = ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_restrict_type")


def definitions(binary: Path) -> Iterator[tuple[str, DIE, str]]:
    """The keyword, entry and source file of everything named and defined at the top level."""
    content = binary.read_bytes()
    if content.startswith(b"\x7fELF"):
        info = ELFFile(io.BytesIO(content)).get_dwarf_info()
    else:
        is_mach_o = content.startswith(b"\xcf\xfa\xed\xfe")
        info = _from_sections(content, (_in_mach_o if is_mach_o else _in_coff)(content))
    for unit in info.iter_CUs():
        files = info.line_program_for_CU(unit)["file_entry"]
        for entry in unit.get_top_DIE().iter_children():
            file = _attribute(entry, "decl_file")
            if entry.tag in KEYWORDS and name(entry) and file and not _is_opaque(entry):
                yield KEYWORDS[entry.tag], entry, Path(files[file - 1].name.decode()).name


def _in_coff(content: bytes) -> Iterator[tuple[bytes, int, int]]:
    count, symbols, symbol_count = struct.unpack_from("<2xH4xII", content)
    long_names = content[symbols + 18 * symbol_count :]
    for label, size, start in struct.iter_unpack("<8s8xII16x", content[20 : 20 + 40 * count]):
        if label.startswith(b"/"):
            label = long_names[int(label[1:].rstrip(b"\0")) :].partition(b"\0")[0]
        yield label, size, start


def _in_mach_o(content: bytes) -> Iterator[tuple[bytes, int, int]]:
    [count] = struct.unpack_from("<96xI", content)  # an object has one segment, which comes first
    return struct.iter_unpack("<16s24xQI28x", content[104 : 104 + 80 * count])


def _from_sections(content: bytes, table: Iterator[tuple[bytes, int, int]]) -> DWARFInfo:
    """An object file of Windows or macOS, whose offsets between sections need no relocating."""
    sections = {key: None for key in inspect.signature(DWARFInfo).parameters if key != "config"}
    for label, size, start in table:
        if (key := label.strip(b"._\0").decode() + "_sec") in sections:
            stream = io.BytesIO(content[start : start + size])
            sections[key] = DebugSectionDescriptor(stream, key, start, size, 0)
    return DWARFInfo(DwarfConfig(True, "x64", 8), **sections)


def name(entry: DIE) -> str:
    return (_attribute(entry, "name") or b"").decode()


def target(entry: DIE) -> DIE | None:
    return entry.get_DIE_from_attribute("DW_AT_type") if _attribute(entry, "type") else None


def members(record: DIE, prefix: str = "") -> Iterator[tuple[str, DIE]]:
    """Each field's path and type. Those of a nameless struct or union stand in its place."""
    for member in record.iter_children():
        if member.tag != "DW_TAG_member":
            continue
        inner = target(member)
        if inner.tag in KEYWORDS and not name(inner):
            yield from members(inner, f"{prefix}{name(member)}." if name(member) else prefix)
        else:
            yield prefix + name(member), inner


def spell(entry: DIE | None) -> str:
    """A type in the notation of `binding.spell`."""
    if entry is None:
        return "void"
    if name(entry) in ("char", "FILE"):
        return name(entry)
    if entry.tag in _TRANSPARENT:
        return spell(target(entry))
    if entry.tag == "DW_TAG_base_type":
        return f"{_ENCODINGS[_attribute(entry, 'encoding')]}{8 * _attribute(entry, 'byte_size')}"
    if entry.tag == "DW_TAG_pointer_type":
        return f"*{spell(target(entry))}"
    if entry.tag == "DW_TAG_array_type":
        bounds = "".join(f"[{_length(bound)}]" for bound in entry.iter_children())
        return bounds + spell(target(entry))
    if entry.tag == "DW_TAG_subroutine_type":
        parameters = ", ".join(spell(target(child)) for child in entry.iter_children())
        return f"({parameters}) -> {spell(target(entry))}"
    return f"{KEYWORDS[entry.tag]} {name(entry)}"


def _length(bound: DIE) -> int:
    return _attribute(bound, "count") or _attribute(bound, "upper_bound") + 1


def _is_opaque(entry: DIE) -> bool:
    return bool(_attribute(entry, "declaration"))


def _attribute(entry: DIE, key: str):
    attribute = entry.attributes.get(f"DW_AT_{key}")
    return attribute and attribute.value
