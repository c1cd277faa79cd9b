"""A chat model and embeddings for LangChain."""

import importlib.util

if importlib.util.find_spec("langchain_core") is None:
    raise ModuleNotFoundError(
        'pyllama.langchain needs langchain-core: run `pip install ".[langchain]"` in a clone',
        name="langchain_core",
    )

from pyllama.langchain.chat import ChatPyllama
from pyllama.langchain.embeddings import PyllamaEmbeddings

__all__ = ["ChatPyllama", "PyllamaEmbeddings"]
