"""Acts whose answers are known beforehand: through the tiers, the queue, the server and the pool."""

import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from premises import GREEDY, LENGTH, STORIES
from protocols import PROTOCOLS, Heard, Responses, events_of
from traffic import PRIORITIES, Caller

# Our kernels give the same bits in any traffic. This leaves room for llama.cpp's.
TOLERANCE = 0.02
_ROUTES = [("/llm", "own")] * 3 + [("/pool", "own"), ("/pool", "other"), ("/pool", "other")]


class Visitor(Caller):
    def __init__(self, premises, seed):
        super().__init__(premises.llm, seed)
        self.premises = premises

    def retell(self, story=None):
        story = self._story() if story is None else story
        priority = self.random.choice(PRIORITIES)
        self._check(self._stream(self.llm, story, priority=priority).result(), "own", story)

    def retell_each(self):
        """More than the slots hold, so that one comes back from below them."""
        for story in [*range(self.llm.parallel + 1), 0]:
            self.retell(story)

    def jump_the_queue(self):
        """Requests of the lowest priority take every slot, and then an urgent one comes."""
        slow_story, urgent_story, urgent = self._story(), self._story(), []
        all_asked = threading.Event()

        def interrupt(logits, history):
            all_asked.wait()
            if len(history) == LENGTH - 2 and not urgent:
                with ThreadPoolExecutor(1) as thread:  # a sampler may not call its own LLM
                    urgent.append(thread.submit(self._stream, self.llm, urgent_story, priority=9))

        try:
            options = {"priority": -9, "sampler": interrupt, "n": self.llm.parallel}
            slow = self._stream(self.llm, slow_story, **options)
        finally:
            all_asked.set()
        for stream in slow:
            self._check(stream.result(), "own", slow_story)
        self._check(urgent.pop().result().result(), "own", urgent_story)

    def lease(self, name=None, story=None):
        name = name or self.random.choice(self.premises.pool.names)
        story = self._story() if story is None else story
        with self.premises.pool.lease(name) as llm:
            stream = self._stream(llm, story)  # which outlives its lease
        return llm, self._check(stream.result(), name, story)

    def outlive_an_unload(self):
        for name in self.premises.pool.names:
            llm, _ = self.lease(name, 0)
            while not llm.closed:
                time.sleep(0.01)
            assert self.lease(name, 0)[1].usage.cached_tokens > 0

    def ask_the_server(self, protocol=None, is_streamed=None):
        protocol, is_streamed = self._manner(protocol, is_streamed)
        (mount, name), story = self.random.choice(_ROUTES), self._story()
        body = self._body(protocol, name, story) | {"stream": is_streamed}
        text = self.premises.fetch("POST", mount + protocol.path, body)
        if is_streamed:
            heard = protocol.streamed(list(events_of(text.encode().splitlines())))
        else:
            heard = protocol.whole(json.loads(text))
        assert heard == self._expected(name, story), (mount, name, story, text)
        self.counts[f"{protocol.name} {'streamed' if is_streamed else 'whole'}"] += 1

    def hang_up(self, protocol=None, is_streamed=None, route=None):
        """On a reply that would fill the context: in the middle of it, or before it has a status."""
        protocol, is_streamed = self._manner(protocol, is_streamed)
        mount, name = route or self.random.choice(_ROUTES)
        body = self._body(protocol, name, self._story())
        body |= {"stream": is_streamed, protocol.limit: None}
        with self.premises.sending("POST", mount + protocol.path, body) as connection:
            if is_streamed:
                with connection.getresponse() as response:
                    assert response.status == 200 and next(events_of(response))
            else:
                time.sleep(self.random.random() / 50)
        self.counts[f"{protocol.name} hung up on"] += 1

    def use_each_protocol(self):
        for manner in itertools.product(PROTOCOLS, [False, True]):
            self.ask_the_server(*manner)
            for route in [("/llm", "own"), ("/pool", "other")]:
                self.hang_up(*manner, route)

    def be_refused_by_the_server(self):
        protocol, is_streamed = self._manner(None, None)
        body = protocol.asking("word " * self.llm.n_ctx) | {"stream": is_streamed}
        error = json.loads(self.premises.fetch("POST", f"/llm{protocol.path}", body, 400))["error"]
        assert str(self.llm.n_ctx) in error["message"]
        self.counts["refused"] += 1

    def follow_a_stored_response(self):
        protocol, story, fetch = Responses(), self._story(), self.premises.fetch
        body, path = self._body(protocol, "own", story), f"/llm{protocol.path}"
        first = json.loads(fetch("POST", path, body | {"store": True}))
        heard, own_path = protocol.whole(first), f"{path}/{first['id']}"
        assert heard == self._expected("own", story) and json.loads(fetch("GET", own_path)) == first
        body |= {"input": "Go on.", "previous_response_id": first["id"]}
        second = protocol.whole(json.loads(fetch("POST", path, body)))
        assert second.prompt_tokens > heard.prompt_tokens
        fetch("DELETE", own_path)
        fetch("GET", own_path, status=404)
        self.counts["stored responses"] += 1

    def _story(self):
        return self.random.randrange(len(STORIES))

    def _manner(self, protocol, is_streamed):
        if protocol:
            return protocol, is_streamed
        return self.random.choice(PROTOCOLS), self.random.random() < 0.5

    def _stream(self, llm, story, **options):
        return llm.stream_chat(STORIES[story], max_tokens=LENGTH, logprobs=0, **GREEDY, **options)

    def _body(self, protocol, name, story):
        fields = {"model": name, protocol.limit: LENGTH, "priority": self.random.choice(PRIORITIES)}
        return protocol.asking(STORIES[story]) | fields | GREEDY

    def _expected(self, name, story):
        answer = self.premises.answers[name][story]
        return Heard(answer.text, answer.usage.prompt_tokens, answer.usage.completion_tokens)

    def _check(self, reply, name, story):
        answer = self.premises.answers[name][story]
        assert reply.tokens == answer.tokens, (name, story, reply, answer)
        for given, known in zip(reply.logprobs, answer.logprobs, strict=True):
            assert abs(given.logprob - known.logprob) < TOLERANCE, (name, story, reply, answer)
        self.counts["known answers"] += 1
        return self.served(reply)


# How often each comes, as in `SYNC_ACTS`.
VISITS = {
    Visitor.retell_each: 0,
    Visitor.outlive_an_unload: 0,
    Visitor.use_each_protocol: 0,
    Visitor.retell: 6,
    Visitor.jump_the_queue: 1,
    Visitor.lease: 1,
    Visitor.ask_the_server: 10,
    Visitor.hang_up: 5,
    Visitor.be_refused_by_the_server: 1,
    Visitor.follow_a_stored_response: 1,
}
