"""llama.cpp inside a Python program.

The public API is the names below, `pyllama.samplers` and `pyllama.capi`. Other modules are private.
"""

from pyllama import samplers
from pyllama.chat.options import ChatOptions
from pyllama.chat.parsing import ToolCallDelta
from pyllama.chat.prompt import Prompt, Raw
from pyllama.core.batch import Batch
from pyllama.core.context import Context
from pyllama.core.devices import Device, devices
from pyllama.core.memory import Memory
from pyllama.core.sampler import Sampler
from pyllama.core.state import State
from pyllama.core.vocab import Vocab
from pyllama.errors import (
    BackendError,
    ClosedError,
    ContextFullError,
    EngineError,
    Error,
    InvalidArgumentError,
    ModelError,
    OutputError,
    StateError,
    UnsupportedError,
)
from pyllama.runtime.options import GenerationOptions
from pyllama.sources import convert, quantize
from pyllama.sources.model import Model, ModelInfo, inspect
from pyllama.tasks.classifier import Classifier
from pyllama.tasks.conversation import Conversation
from pyllama.tasks.embedder import Embedder
from pyllama.tasks.llm import LLM
from pyllama.tasks.reranker import Ranked, Reranker
from pyllama.tasks.results import Chunk, Logprob, Reply, Score, Status, Timings, ToolCall, Usage
from pyllama.tasks.stream import Stream
from pyllama.tasks.turn import Turn

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "BackendError",
    "Batch",
    "ChatOptions",
    "Chunk",
    "Classifier",
    "ClosedError",
    "Context",
    "ContextFullError",
    "Conversation",
    "Device",
    "Embedder",
    "EngineError",
    "Error",
    "GenerationOptions",
    "InvalidArgumentError",
    "Logprob",
    "Memory",
    "Model",
    "ModelError",
    "ModelInfo",
    "OutputError",
    "Prompt",
    "Ranked",
    "Raw",
    "Reply",
    "Reranker",
    "Sampler",
    "Score",
    "State",
    "StateError",
    "Status",
    "Stream",
    "Timings",
    "ToolCall",
    "ToolCallDelta",
    "Turn",
    "UnsupportedError",
    "Usage",
    "Vocab",
    "convert",
    "devices",
    "inspect",
    "quantize",
    "samplers",
]
