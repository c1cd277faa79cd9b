"""For programs that were written for llama-cpp-python. The `llama*` modules have its names."""

import sys
from typing import Any

from pyllama.compat.llama_cpp import (
    llama,
    llama_cache,
    llama_chat_format,
    llama_cpp,
    llama_grammar,
    llama_speculative,
    llama_tokenizer,
    llama_types,
)
from pyllama.compat.llama_cpp.llama import Llama
from pyllama.compat.llama_cpp.llama_cache import LlamaCache as LlamaCache
from pyllama.compat.llama_cpp.llama_cache import LlamaDiskCache, LlamaRAMCache
from pyllama.compat.llama_cpp.llama_grammar import LlamaGrammar
from pyllama.compat.llama_cpp.llama_tokenizer import LlamaTokenizer as LlamaTokenizer
from pyllama.compat.llama_cpp.sampling import LogitsProcessor as LogitsProcessor
from pyllama.compat.llama_cpp.sampling import LogitsProcessorList, StoppingCriteriaList
from pyllama.compat.llama_cpp.sampling import StoppingCriteria as StoppingCriteria
from pyllama.compat.llama_cpp.stepping import LlamaState
from pyllama.errors import UnsupportedError

__all__ = [
    "Llama",
    "LlamaDiskCache",
    "LlamaGrammar",
    "LlamaRAMCache",
    "LlamaState",
    "LogitsProcessorList",
    "StoppingCriteriaList",
    "install",
]
__version__ = "0.3.38"  # the release whose interface this is

_MODULES = (
    llama,
    llama_cache,
    llama_chat_format,
    llama_cpp,
    llama_grammar,
    llama_speculative,
    llama_tokenizer,
    llama_types,
)


def install() -> None:
    """Make `import llama_cpp` give this package, for the rest of this process.

    Raises:
        UnsupportedError: The original has been imported already, so some code would keep it.
    """
    package = sys.modules[__name__]
    if sys.modules.setdefault("llama_cpp", package) is not package:
        raise UnsupportedError("llama_cpp has been imported already: call install() before that")
    for module in _MODULES:
        sys.modules[module.__name__.removeprefix("pyllama.compat.")] = module


def __getattr__(name: str) -> Any:
    return getattr(llama_types if name.startswith(llama_types.PREFIXES) else llama_cpp, name)
