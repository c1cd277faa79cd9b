"""What the traffic visits: an LLM with all its cache's tiers, a pool, and a server on both."""

import http.client
import json
import logging
import random
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from unittest import mock

from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families
from protocols import PROTOCOLS
from tiny_models import KINDS, tiny_model
from traffic import WORDS

import pyllama as pl
from pyllama.runtime.cache.tiers import Tiers
from pyllama.runtime.scheduler import Scheduler
from pyllama.server import create_app, listening

# There are too few tokens for four long requests, so some are set aside and read again.
SIZES = {"n_ctx": 512, "cache_tokens": 768, "threads": 1}
# They part at once, and each is long enough for the disk.
STORIES = [f"{n}: " + " ".join(random.Random(n).choices(WORDS, k=60)) for n in range(6)]
GREEDY = {"temperature": 0, "ignore_eos": True}
LENGTH = 6
MOUNTS = ("/llm", "/pool")

_STORIES_IN_RAM, _STORIES_ON_DISK = 3, 16
_IDLE_SECONDS = 0.1


class Premises:
    """The models are "own", which is also the LLM's, and "other"."""

    def __init__(self, source):
        self._counts, self._counting = Counter(), threading.Lock()
        self._last_loaded, self._logged = {}, []
        self.answers = {}
        """What each model says to each story when it is alone, with nothing cached."""
        sources = {"own": source, "other": tiny_model(KINDS["sliding"])}
        story_bytes = max(self._learn(name, each) for name, each in sources.items())
        self._tiers = {
            "cache_bytes": _STORIES_IN_RAM * story_bytes,
            "cache_dir_bytes": _STORIES_ON_DISK * story_bytes,
        }
        with ExitStack() as owned:
            own = owned.enter_context
            own(self._watched())
            self._folder = folder = Path(own(tempfile.TemporaryDirectory()))
            self.llm = own(pl.LLM(source, cache_dir=folder / "llm", **self._tiers, **SIZES))
            pooling = {"idle_timeout": _IDLE_SECONDS, "on_load": self._count_a_load}
            self.pool = own(
                pl.LLMPool(sources, cache_dir=folder / "pool", **pooling, **self._tiers, **SIZES)
            )
            self._server, self._port = own(_served(create_app(self.llm), create_app(self.pool)))
            self.close = owned.pop_all().close

    @contextmanager
    def sending(self, method, path, body=None):
        """Gives a connection of its own, whose answer need not be read."""
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(method, path, body and json.dumps(body))
            yield connection

    def fetch(self, method, path, body=None, status=200):
        with self.sending(method, path, body) as connection, connection.getresponse() as response:
            text = response.read().decode()
        assert response.status == status, (path, body, text)
        return text

    def counts(self):
        """Of what no caller can see."""
        seen = Counter({"stopped by hanging up": self.pool.metrics().cancelled})
        names = {protocol.path: protocol.name for protocol in PROTOCOLS}
        for labels, count in (each for mount in MOUNTS for each in self._requests(mount)):
            assert int(labels["status"]) < 500, labels
            if labels["status"] == "499" and labels["route"] in names:
                seen[f"{names[labels['route']]} lost its client"] += count
        return +seen + self._counts

    def settle(self):
        """Wait until all is idle, check the tiers' bounds, and empty the LLM's."""
        while self._server.server_state.connections or self.llm.status().requests:
            time.sleep(0.01)
        while not all(llm.closed for llm in self._last_loaded.values()) or self.pool.loaded:
            time.sleep(0.01)
        assert not self._logged, self._logged
        assert self.llm.status().ram_bytes <= self._tiers["cache_bytes"]
        self.llm.clear_cache()
        assert (self.llm.status().ram_bytes, list((self._folder / "llm").iterdir())) == (0, [])

    def disk_is_within_bounds(self):
        """That of the pool, which is never emptied. Its writers must have ended."""
        size = sum(path.stat().st_size for path in (self._folder / "pool").iterdir())
        return size <= self._tiers["cache_dir_bytes"]

    def _learn(self, name, source):
        """Gives the bytes that a story takes in a tier."""
        with pl.LLM(source, parallel=1, **SIZES) as llm:
            options = {"max_tokens": LENGTH, "logprobs": 0, **GREEDY}
            self.answers[name] = [llm.chat(story, cache=False, **options) for story in STORIES]
            for story in STORIES[:2]:
                llm.chat(story, **options)
            return llm.status().ram_bytes

    def _requests(self, mount):
        for family in text_string_to_metric_families(self.fetch("GET", f"{mount}/metrics")):
            for sample in family.samples:
                if sample.name == "pyllama_requests_total":
                    yield sample.labels, int(sample.value)

    def _count(self, name):
        with self._counting:
            self._counts[name] += 1

    def _count_a_load(self, llm):
        if last := self._last_loaded.get(llm.model.path):
            assert last.closed
            self._count("reloads")
        self._last_loaded[llm.model.path] = llm

    @contextmanager
    def _watched(self):
        """A reply does not say which tier it came from, nor whether it gave way to another."""
        restore, set_aside = Tiers.restore, Scheduler._set_aside

        def restoring(tiers, entry, *rest):
            tier = "RAM" if entry in list(tiers.ram) else "disk"
            if is_back := restore(tiers, entry, *rest):
                self._count(f"from {tier}")
            return is_back

        def setting_aside(scheduler):
            lowest = min(job.channel.priority for job in scheduler.admitted)
            if scheduler.queue and scheduler.queue.first.channel.priority > lowest:
                self._count("outranked")
            set_aside(scheduler)

        errors = logging.Handler(logging.ERROR)
        errors.emit = lambda record: self._logged.append(errors.format(record))
        with (
            mock.patch.object(Tiers, "restore", restoring),
            mock.patch.object(Scheduler, "_set_aside", setting_aside),
            mock.patch.object(logging.getLogger("pyllama.server"), "handlers", [errors]),
        ):
            yield


@contextmanager
def _served(*apps):
    whole = FastAPI()
    for mount, app in zip(MOUNTS, apps, strict=True):
        whole.mount(mount, app)
    with listening.listen("127.0.0.1", 0) as listener:
        server, port = listening.Server(whole, 1, lambda: None), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield server, port
        finally:
            server.should_exit = True
            thread.join()
