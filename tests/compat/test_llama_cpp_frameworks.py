"""Frameworks that were written for llama-cpp-python run on the drop-in, unchanged."""

import textwrap

import pytest
from support import SMOLLM, run_python

from pyllama.sources import resolve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

_START = """
import os, sys, warnings
import pyllama

pyllama.compat.llama_cpp.install()
warnings.simplefilter("ignore", DeprecationWarning)
os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"
sys.stderr = sys.stdout
path, question = sys.argv[1], "What is the capital of France?"
"""


def run(script, source=SMOLLM):
    run_python(_START + textwrap.dedent(script), resolve(source), timeout=800)


def test_langchain_chats():
    run("""
        from typing import Literal

        from langchain_community.chat_models import ChatLlamaCpp
        from langchain_community.llms import LlamaCpp
        from langchain_core.messages import HumanMessage, ToolMessage
        from pydantic import BaseModel

        class City(BaseModel):
            "A capital."
            name: Literal["Paris", "Rome"]

        # Its default of 10,000 would replace the model's own, in the original too.
        shared = dict(model_path=path, temperature=0, rope_freq_base=0, n_threads=1, n_ctx=1024)
        chat = ChatLlamaCpp(max_tokens=48, stop=["."], **shared)
        answer = chat.invoke(question).content
        assert "Paris" in answer, answer
        chunks = [chunk.content for chunk in chat.stream(question)]
        assert "".join(chunks) == answer and len(chunks) > 3
        assert [reply.content for reply in chat.batch([question] * 3)] == [answer] * 3
        assert isinstance(chat.with_structured_output(City).invoke(question), City)

        calling = chat.bind_tools([City], tool_choice=True)
        first, *rest = calling.stream(question)
        [call] = (message := sum(rest, first)).tool_calls
        assert call["name"] == "City" and City(**call["args"])
        history = [HumanMessage(question), message, ToolMessage("Sunny", tool_call_id=call["id"])]
        assert chat.invoke(history, max_tokens=4).content

        text = LlamaCpp(max_tokens=8, **shared)
        assert "Paris" in text.invoke("Rome is the capital of Italy. The capital of France is")
        assert text.get_num_tokens("Hello world") == 2
    """)


def test_langchain_embeds():
    script = """
        import numpy as np
        from langchain_community.embeddings import LlamaCppEmbeddings

        embeddings = LlamaCppEmbeddings(model_path=path, n_threads=1)
        rows = np.array(embeddings.embed_documents(["Bake the loaf.", "The ferry leaves at dawn."]))
        assert rows.shape == (2, 384)
        assert (rows @ embeddings.embed_query("When does the boat go?")).argmax() == 1
    """
    run(script, "sentence-transformers/all-MiniLM-L6-v2")


def test_llamaindex():
    run(r"""
        from llama_index.core.llms import ChatMessage
        from llama_index.llms.llama_cpp import LlamaCPP

        def marked_up(text):
            return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"

        llm = LlamaCPP(
            model_path=path,
            temperature=0,
            max_new_tokens=12,
            model_kwargs={"n_threads": 1, "n_gpu_layers": 1},
            completion_to_prompt=marked_up,
            messages_to_prompt=lambda messages: marked_up(messages[0].content),
        )
        assert llm.metadata.context_window == 3900
        assert "Paris" in (answer := llm.complete(question).text), answer
        assert "".join(part.delta for part in llm.stream_complete(question)) == answer
        assert llm.chat([ChatMessage(content=question)]).message.content == answer
    """)


def test_haystack():
    run("""
        from haystack.dataclasses import ChatMessage
        from haystack.tools import Tool
        from haystack_integrations.components.generators.llama_cpp import LlamaCppChatGenerator

        options = {"temperature": 0, "max_tokens": 12}
        generator = LlamaCppChatGenerator(path, model_kwargs={"n_threads": 1}, generation_kwargs=options)
        messages = [ChatMessage.from_user(question)]
        [reply] = generator.run(messages)["replies"]
        assert "Paris" in reply.text and reply.meta["usage"]["completion_tokens"] > 3
        chunks = []
        [streamed] = generator.run(messages, streaming_callback=chunks.append)["replies"]
        assert streamed.text == reply.text and len(chunks) > 3

        schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
        tools = [Tool(name="visit", description="Go.", parameters=schema, function=lambda city: city)]
        named = {"tool_choice": {"type": "function", "function": {"name": "visit"}}, "max_tokens": 60}
        for callback in (None, chunks.append):
            [reply] = generator.run(messages, named, tools=tools, streaming_callback=callback)["replies"]
            assert (reply.tool_call.tool_name, reply.tool_call.arguments) == ("visit", {"city": "Paris"})
        messages += [reply, ChatMessage.from_tool("Sunny", reply.tool_call)]
        assert generator.run(messages, {"tool_choice": "none"}, tools=tools)["replies"][0].text
        generator.close()
    """)
