"""Writes what exports.map says as the list that a Windows linker needs, and then links.

python exports.py LIST_OF_OBJECTS OUTPUT LINK_COMMAND...
"""

import re
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_EXPORTED = re.compile(rb"(_Z\d\d)?pyllama_\w+|ggml_backend_(init|score)")
_EXTERNAL = 2


def defined_symbols(coff: bytes) -> Iterator[bytes]:
    is_big = coff.startswith(b"\0\0\xff\xff")  # the format for over 65,535 sections
    start, count = struct.unpack_from("<II", coff, 48 if is_big else 8)
    record = struct.Struct("<8s4xi2xBB" if is_big else "<8s4xh2xBB")
    long_names = start + count * record.size
    records = record.iter_unpack(coff[start:long_names])
    for name, section, storage, auxiliaries in records:
        if storage == _EXTERNAL and section > 0 and name.startswith(bytes(4)):
            first = long_names + int.from_bytes(name[4:], "little")
            yield coff[first : coff.index(b"\0", first)]
        for _ in range(auxiliaries):
            next(records)


if __name__ == "__main__":
    objects = Path(sys.argv[1]).read_text(encoding="utf-8").split(";")
    names = {name for file in objects for name in defined_symbols(Path(file).read_bytes())}
    exports = sorted(filter(_EXPORTED.fullmatch, names))
    Path(sys.argv[2]).write_bytes(b"\n".join([b"EXPORTS", *exports, b""]))
    sys.exit(subprocess.call(sys.argv[3:]))
