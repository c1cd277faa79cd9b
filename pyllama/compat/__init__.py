"""For programs that come from llama-cpp-python, llamarn, llama.node or llama.rn."""

import lazy_loader

from pyllama.compat.conversion import from_js

__all__ = ["from_js"]
__getattr__, *_ = lazy_loader.attach(__name__, submodules=["llama_cpp"])
