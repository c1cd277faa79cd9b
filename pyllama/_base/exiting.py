"""Registered by `import pyllama`, so that a program's own exit handlers run before ours."""

import atexit
from contextlib import ExitStack

last = ExitStack()
atexit.register(last.close)
