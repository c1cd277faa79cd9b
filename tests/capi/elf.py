"""The dynamic symbols and dependencies of the installed binaries."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from elftools.elf.elffile import ELFFile

from pyllama.capi import LIBRARY_DIR

from .toolchain import LIBRARIES

ENGINE = [LIBRARY_DIR / f"libpyllama-{name}.so" for name in LIBRARIES]
PLUGINS = sorted(set(LIBRARY_DIR.glob("*.so")) - set(ENGINE))
MODULES = sorted(LIBRARY_DIR.parent.glob("*.so"))


@dataclass(frozen=True)
class Linkage:
    exports: set[str]
    imports: set[str]
    needs: set[str]
    soname: str | None


@cache
def linkage(path: Path) -> Linkage:
    with path.open("rb") as stream:
        binary = ELFFile(stream)
        symbols = binary.get_section_by_name(".dynsym").iter_symbols()
        visible = [symbol for symbol in symbols if symbol["st_info"]["bind"] != "STB_LOCAL"]
        dynamic = binary.get_section_by_name(".dynamic")
        return Linkage(
            exports={symbol.name for symbol in visible if symbol["st_shndx"] != "SHN_UNDEF"},
            imports={symbol.name for symbol in visible if symbol["st_shndx"] == "SHN_UNDEF"},
            needs={tag.needed for tag in dynamic.iter_tags("DT_NEEDED")},
            soname=next((tag.soname for tag in dynamic.iter_tags("DT_SONAME")), None),
        )


def engine_exports() -> set[str]:
    return set().union(*(linkage(library).exports for library in ENGINE))
