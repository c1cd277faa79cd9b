"""For programs that come from llamarn, llama.node or llama.rn."""

from pyllama.compat.conversion import from_js

__all__ = ["from_js"]
