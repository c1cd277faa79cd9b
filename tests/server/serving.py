"""A server on loopback, over tiny models whose words a test can dictate."""

import base64
import contextlib
import functools
import io
import json
import threading

import httpx
import openai
import PIL.Image
from chat.formats import says
from support import EXACT, UPSTREAM
from tiny_models import tiny_model

import pyllama as pl
from pyllama.server import listening

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
BRIEF = {"messages": HELLO, "max_tokens": 1}
VALID = {
    CHAT: BRIEF,
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": BRIEF,
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/rerank": {"query": "Hi", "documents": ["Ho"]},
    "/tokenize": {"content": "Hi"},
    "/detokenize": {"tokens": []},
}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Look up the forecast.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}


@functools.cache
def chat_file():
    """With Qwen3's template, which has tools and reasoning."""
    template = (UPSTREAM / "models/templates/Qwen-Qwen3-0.6B.jinja").read_text("utf-8")
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    return tiny_model("llama", template=template, extra_tokens=dict.fromkeys(markers, "user"))


class Directed(pl.LLM):
    """Every request gets `sampler`, which no client could pass. `streams` are those it started."""

    def __init__(self, source=None, **settings):
        super().__init__(source or chat_file(), **{"n_ctx": 1024, **EXACT, **settings})
        self.sampler, self.streams = None, []

    def stream_chat(self, messages, **options):
        self.asked = messages, options
        return self._kept(super().stream_chat(messages, sampler=self.sampler, **options))

    def stream_complete(self, prompt, **options):
        return self._kept(super().stream_complete(prompt, sampler=self.sampler, **options))

    def _kept(self, started):
        self.streams += started if isinstance(started, list) else [started]
        return started

    def say(self, *parts):
        """For every request."""
        self.sampler = says(self, "".join(parts))

    def say_in_turn(self, *texts):
        self.sampler = says(self, *texts)


def calling(*cities):
    calls = [json.dumps({"name": "weather", "arguments": {"city": city}}) for city in cities]
    return [
        part for call in calls for part in ("\n", "<tool_call>", f"\n{call}\n", "</tool_call>")
    ][1:]


class Running:
    def __init__(self, url, port):
        self.url, self.port = url, port
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False)

    def post(self, path, **body):
        return self.http.post(path, json=body)

    @functools.cached_property
    def openai(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="none",
            max_retries=0,
            _strict_response_validation=True,
        )

    @functools.cached_property
    def anthropic(self):
        import anthropic  # slow to import

        return anthropic.Anthropic(
            base_url=self.url, api_key="none", max_retries=0, _strict_response_validation=True
        )


@contextlib.contextmanager
def running(app, timeout=60, on_timeout=lambda: None):
    with listening.listen("127.0.0.1", 0) as listener:
        server = listening.Server(app, timeout, on_timeout)
        it = Running(listening.url_of(listener), listener.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield it
        finally:
            it.http.close()
            for client in vars(it).keys() & {"openai", "anthropic"}:
                getattr(it, client).close()
            server.should_exit = True
            thread.join()


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    if "/v1/messages" in response.url.path:
        assert (response.json()["type"], set(error)) == ("error", {"message", "type"})
    else:
        assert set(error) == {"message", "type", "param", "code"}
    return error


def events_of(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *events, end = response.text.split("\n\n")
    assert end == "" and all(event.startswith("data: ") for event in events)
    return [event[6:] if event == "data: [DONE]" else json.loads(event[6:]) for event in events]


def named_events_of(response):
    *events, end = (event.split("\n") for event in response.text.split("\n\n"))
    data = [json.loads(line.removeprefix("data: ")) for _, line in events]
    assert end == [""] and [name for name, _ in events] == [f"event: {d['type']}" for d in data]
    return data


def png(colour):
    buffer = io.BytesIO()
    PIL.Image.new("RGB", (32, 32), colour).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
