"""llama.cpp inside a Python program.

The public API is the names in `__all__`, and the modules `backends`, `capi`, `compat`, `samplers`,
`sources` and `testing`. `langchain`, `mcp`, `prometheus`, `ray` and `server` are public too, and need
their extras. The rest is private.
"""

import lazy_loader

from pyllama import capi  # noqa: F401  so that a broken installation fails at once
from pyllama._base import exiting  # noqa: F401

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
