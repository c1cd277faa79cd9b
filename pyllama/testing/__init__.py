"""An `LLM` for an application's tests, which says what it is told to."""

from pyllama.testing.replies import call, reply
from pyllama.testing.scripted_llm import ScriptedLLM, ScriptedRequest, scripted

__all__ = ["ScriptedLLM", "ScriptedRequest", "call", "reply", "scripted"]
