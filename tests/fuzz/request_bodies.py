"""Requests to the server, which must answer each in its protocol, and never with a 5xx."""

import asyncio
import base64
import json
import logging

import httpx
import numpy as np
from chat.formats import TEMPLATES
from fuzz import mutations
from tiny_models import tiny_model
from tiny_projectors import tiny_projector
from tiny_speakers import tiny_speaker

import pyllama as pl
from pyllama.chat.media_parts import to_part
from pyllama.core.media.audio import to_wav
from pyllama.server import create_app

PICTURE = pl.Image(np.zeros((8, 8, 3), "u1"))
URL = to_part(PICTURE)["image_url"]["url"]
SOUND = {"data": base64.b64encode(to_wav(pl.Audio([0.5] * 9, rate=8000))).decode(), "format": "wav"}
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
EXTENSIONS = {
    "stream": True,
    "seed": 1,
    "priority": 1,
    "cache": False,
    "cache_salt": "a",
    "stop": ["b"],
    "temperature": 0.5,
    "top_k": 3,
    "min_tokens": 1,
    "confidence": True,
    "regex": "a+",
    "choices": ["a", "b"],
    "grammar": 'root ::= "a"',
    "stop_token_ids": [5],
    "mirostat": 2,
    "dry_multiplier": 1.0,
    "dry_sequence_breakers": ["a"],
    "ignore_eos": True,
    "model": "a",
    "chat_template_kwargs": {"enable_thinking": False, "messages": [], "bos_token": "a"},
}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts) or "Hi"}


def _chat():
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    picture = {"type": "image_url", "image_url": {"url": URL}}
    history = [
        {"role": "developer", "content": [text("Be brief.")]},
        user(),
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [text("2"), picture]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        user(),
    ]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool]}}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    result = {"role": "tool", "content": [{"type": "input_audio", "input_audio": SOUND}]}
    return [
        {"messages": history, "tools": [tool], "tool_choice": allowed, "stream": True},
        {"messages": [user(), result], "response_format": form, "reasoning_effort": "low"},
        {"messages": [user(picture, to_part(pl.Video([PICTURE])))], "n": 2, "thinking": 1},
        {"messages": [user()], "logprobs": True, "top_logprobs": 2, "logit_bias": {"5": 1}},
        {"messages": history[:5], "continue_final_message": True, "max_completion_tokens": 2},
    ]


def _messages():
    tool = {"name": "f", "description": "Do", "input_schema": SCHEMA, "strict": True}
    source = {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}
    picture = {"type": "image", "source": source}
    found = [
        {"type": "document", "title": "A", "source": {"type": "text", "data": "B"}},
        {"type": "document", "context": "A", "source": {"type": "content", "content": [picture]}},
        {"type": "search_result", "title": "A", "source": "B", "content": [text("C")]},
        {"type": "tool_reference", "tool_name": "f"},
    ]
    said = [
        {"type": "thinking", "thinking": "Hm", "signature": "a"},
        {"type": "redacted_thinking", "data": "a"},
        {"type": "server_tool_use", "id": "b"},
        {"type": "web_search_tool_result", "content": {}},
        {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": found}
    history = [user(), {"role": "assistant", "content": said}, user(result, text("So?"))]
    choice = {"type": "tool", "name": "f", "disable_parallel_tool_use": True}
    output = {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}
    thinking = {"type": "enabled", "budget_tokens": 1}
    return [
        {"messages": history, "tools": [tool], "tool_choice": choice, "stream": True},
        {"messages": [user(picture)], "output_config": output, "thinking": thinking},
        {
            "messages": [user()],
            "tools": [tool, {"type": "web_search_1"}],
            "tool_choice": {"type": "any"},
        },
        {
            "system": [text("x-anthropic-billing-header: a=b; Be brief.")],
            "messages": [user(), {"role": "assistant", "content": "So"}],
            "stop_sequences": ["a"],
        },
    ]


def _responses(stored):
    function = {"type": "function", "name": "f", "parameters": SCHEMA, "strict": True}
    custom = {"type": "custom", "name": "g", "format": {"type": "grammar", "definition": "a"}}
    tools = [
        {"type": "namespace", "name": "n", "tools": [function]},
        custom,
        {"type": "web_search"},
    ]
    picture = {"type": "input_image", "image_url": URL}
    sound = {"type": "input_audio", "input_audio": SOUND}
    history = [
        {"type": "message", "role": "developer", "content": [text("Be brief.", "input_text")]},
        user(),
        {"type": "reasoning", "summary": [text("Hm", "summary_text")]},
        {"role": "assistant", "content": [text("So", "output_text")]},
        {"type": "function_call", "call_id": "a", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "g", "input": "a"},
        {"type": "function_call_output", "call_id": "a", "output": [picture, sound]},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "2"},
        {"type": "additional_tools", "tools": [function]},
    ]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [custom]}
    reference = {"type": "item_reference", "id": stored["output"][0]["id"]}
    form = {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}
    return [
        {"input": history, "tools": tools, "tool_choice": allowed, "stream": True},
        {"input": "Hi", "tools": tools, "tool_choice": custom, "reasoning": {"effort": "none"}},
        {"input": [user(picture), reference, user()], "text": form, "metadata": {"a": "b"}},
        {"input": "Hi", "previous_response_id": stored["id"], "instructions": "A", "store": False},
    ]


class Requests:
    """The application is called in this process, with no socket."""

    def __init__(self):
        self._loop, self._errors = asyncio.new_event_loop(), []
        handler = logging.Handler(logging.ERROR)
        handler.emit = lambda record: self._errors.append(record.exc_info[1])
        logging.getLogger("pyllama.server").addHandler(handler)
        transport = httpx.ASGITransport(create_app(**self.models()))
        self._client = httpx.AsyncClient(transport=transport, base_url="http://localhost")
        self._seeds = self.seeds()
        for path, body in self._seeds:
            assert (answer := self.post(path, json.dumps(body))).status_code == 200, answer.text

    def models(self):
        template = (TEMPLATES / "Qwen-Qwen3-0.6B.jinja").read_text("utf-8")
        markers = dict.fromkeys(["<think>", "</think>", "<tool_call>", "</tool_call>"], "user")
        source = tiny_model("llama", template=template, extra_tokens=markers)
        settings = {"n_ctx": 1024, "threads": 1, "trial": False, "defaults": {"max_tokens": 24}}
        return {"llm": pl.LLM(source, projector=tiny_projector("vision"), **settings)}

    def post(self, path, body):
        return self._loop.run_until_complete(self._client.post(path, content=body))

    def write(self, random, path):
        (self._route, body), notes = random.choice(self._seeds), []
        donors = [*(each for _, each in self._seeds), EXTENSIONS]
        if random.random() < 0.3:
            body = body | dict(random.sample(list(self.extensions().items()), 2))
        data = json.dumps(mutations.grafted(random, body, notes, donors)).encode()
        if random.random() < 0.03:
            data = mutations.damaged_bytes(random, data, len(data), notes)
        path.write_bytes(data)
        return [self._route, *notes]

    def extensions(self):
        return EXTENSIONS

    def use(self, random, path):
        answer = self.post(self._route, path.read_bytes())
        if self._errors:
            raise AssertionError(f"it logged {self._errors.pop()!r}")
        kind = answer.headers["content-type"]
        if answer.status_code != 200:
            assert answer.status_code in (400, 404), answer.text
            assert (answer.json().get("type") == "error") == ("messages" in self._route)
            raise pl.InvalidArgumentError(answer.json()["error"]["message"])
        if "event-stream" in kind:
            lines = answer.content.splitlines()
            events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
            assert events and not any(event.get("error") for event in events), events[-1]
        else:
            assert answer.json() if "json" in kind else answer.content


class ChatRequests(Requests):
    def seeds(self):
        completions = [
            {"prompt": ["a", "b"], "n": 2, "echo": True, "logprobs": 1},
            {"prompt": [[5, 6]], "stream": True, "stream_options": {"include_usage": True}},
        ]
        return [
            *(("/v1/chat/completions", body) for body in _chat()),
            *(("/v1/completions", body) for body in completions),
        ]


class MessagesRequests(Requests):
    def seeds(self):
        counted = ("/v1/messages/count_tokens", _messages()[0])
        return [*(("/v1/messages", body) for body in _messages()), counted]


class ResponsesRequests(Requests):
    def seeds(self):
        stored = self.post("/v1/responses", '{"input": "Hi", "seed": 0}').json()
        return [("/v1/responses", body) for body in _responses(stored)]


class SpeechRequests(Requests):
    def models(self):
        return {"speaker": pl.Speaker(tiny_speaker("tiny-voca"), threads=1, trial=False)}

    def extensions(self):
        return {"language": "en", "seed": 2, "voice": "alloy", "stream_format": "audio", "speed": 4}

    def seeds(self):
        body = {"input": "Hi.", "seed": 1, "speed": 1.0, "voice": "default"}
        return [("/v1/audio/speech", body | {"response_format": name}) for name in ("wav", "pcm")]
