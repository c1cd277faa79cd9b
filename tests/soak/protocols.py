"""How a client asks in each protocol, and reads the answer, whole or as events."""

import json
from typing import NamedTuple


class Heard(NamedTuple):
    text: str
    prompt_tokens: int
    completion_tokens: int


class Chat:
    name, path, limit = "chat", "/v1/chat/completions", "max_tokens"

    def asking(self, text):
        messages = [{"role": "user", "content": text}]
        return {"messages": messages, "stream_options": {"include_usage": True}}

    def whole(self, document):
        return self._heard(document["choices"][0]["message"]["content"], document["usage"])

    def streamed(self, events):
        deltas = (choice["delta"] for event in events for choice in event["choices"])
        return self._heard("".join(each.get("content", "") for each in deltas), events[-1]["usage"])

    def _heard(self, text, usage):
        return Heard(text, usage["prompt_tokens"], usage["completion_tokens"])


class Messages:
    name, path, limit = "messages", "/v1/messages", "max_tokens"

    def asking(self, text):
        return {"messages": [{"role": "user", "content": [{"type": "text", "text": text}]}]}

    def whole(self, document):
        return self._heard((block["text"] for block in document["content"]), document["usage"])

    def streamed(self, events):
        assert events[-1] == {"type": "message_stop"}, events[-1]
        deltas = (event["delta"] for event in events if event["type"] == "content_block_delta")
        return self._heard((delta["text"] for delta in deltas), events[-2]["usage"])

    def _heard(self, texts, usage):
        prompt = usage["input_tokens"] + usage["cache_read_input_tokens"]
        return Heard("".join(texts), prompt, usage["output_tokens"])


class Responses:
    name, path, limit = "responses", "/v1/responses", "max_output_tokens"

    def asking(self, text):
        """Stored ones would fill their 256 MiB more slowly than the warm-up lasts."""
        return {"input": text, "store": False}

    def whole(self, document):
        text = "".join(part["text"] for item in document["output"] for part in item["content"])
        return Heard(text, document["usage"]["input_tokens"], document["usage"]["output_tokens"])

    def streamed(self, events):
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        heard = self.whole(events[-1]["response"])
        assert "".join(event.get("delta", "") for event in events) == heard.text, events
        return heard


PROTOCOLS = Chat(), Messages(), Responses()


def events_of(response):
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
