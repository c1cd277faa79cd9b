"""The program that `child.run` starts: `python child_main.py FOLDER KEYS ARGUMENTS...`."""

import importlib
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any


def convert(converter: str, extra_keys: str, *arguments: str) -> None:
    """Run upstream's converter, which has no option to add keys of ours."""
    sys.path.insert(0, converter)
    program = importlib.import_module("convert_hf_to_gguf")
    writer = program.gguf.GGUFWriter
    write_header = writer.write_header_to_file

    def write_fuller_header(self: Any, *args: Any, **options: Any) -> None:
        for template, value in json.loads(extra_keys).items():
            if (key := template.format(arch=self.arch)) not in self.kv_data[0]:
                (self.add_string if isinstance(value, str) else self.add_uint32)(key, value)
        write_header(self, *args, **options)

    writer.write_header_to_file = write_fuller_header
    sys.argv[1:] = arguments
    program.main()


def end_with_parent(pipe: int) -> None:
    """A killed parent cannot stop this process, which might write for another hour."""
    os.read(pipe, 1)
    os._exit(1)


if __name__ == "__main__":
    # This folder's modules must not pass for top-level ones.
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]
    threading.Thread(target=end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that a question gets its answer at once
    convert(*sys.argv[1:])
