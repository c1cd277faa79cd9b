"""Stands in for a C compiler under Wine, and has this machine's own zig do the work.

    python.exe wine_compiler.py ZIG ARGUMENTS...

Wine starts a Linux program, but can neither wait for it nor pipe to it, so they talk through files.
"""

import _winapi
import os
import re
import shlex
import sys
import tempfile
import time
from pathlib import Path


def on_linux(argument: object) -> str:
    return re.sub(r"Z:(\\.*)", lambda path: path[1].replace("\\", "/"), str(argument))


with tempfile.TemporaryDirectory(dir=sys.prefix) as scratch:  # on Z:, which is the root
    folder = Path(scratch)
    (folder / "in").write_bytes(sys.stdin.buffer.read())
    command = shlex.join(map(on_linux, sys.argv[1:]))
    script = f"""
        export ZIG_GLOBAL_CACHE_DIR={shlex.quote(os.environ["HOST_ZIG_CACHE"])}
        cd {shlex.quote(on_linux(folder))}
        {command} <in >out 2>err; echo $? >ending; cd /; mv "$OLDPWD/ending" "$OLDPWD/status"
    """
    (folder / "script").write_bytes(script.encode())
    line = f'sh "{on_linux(folder / "script")}"'
    _winapi.CreateProcess(r"Z:\bin\sh", line, None, None, False, 0, None, None, None)
    while not (folder / "status").exists():
        time.sleep(0.02)
    output = (folder / "out").read_bytes()
    sys.stdout.buffer.write(re.sub(rb'(?m)^(# \d+ ")/', rb"\1Z:/", output))
    sys.stderr.buffer.write((folder / "err").read_bytes())
    status = int((folder / "status").read_text())
sys.exit(status)
