"""What is kept on disk beside a model: cache entries, and conversations with options."""

import datetime
import functools
import io
import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from fuzz import mutations
from fuzz.targets import lora_parts, sound_model
from tiny.files import new_path, write
from tiny_models import KINDS
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.core.context import stored


class CacheEntries:
    """No damage fails a request, and an entry that is passed over changes nothing."""

    PROMPT = np.random.default_rng(0).integers(5, 250, 200).tolist()
    PROMPTS = (PROMPT, [*PROMPT[:150], 5, 6], [*PROMPT, 5, 6, 7])

    @functools.cache  # noqa: B019
    def sound(self, architecture):
        folder = Path(tempfile.mkdtemp(dir=new_path("cache").parent))
        settings = {
            "n_ctx": 256,
            "parallel": 2,
            "threads": 1,
            "cache_bytes": 0,
            "cache_dir": folder,
        }
        with pl.LLM(sound_model(architecture), **settings) as llm:
            llm.complete(self.PROMPT, max_tokens=1)
        [entry] = folder.iterdir()
        data, llm = entry.read_bytes(), pl.LLM(sound_model(architecture), **settings)
        return llm, entry, data, [self._ask(llm, each, cache=False) for each in self.PROMPTS]

    def write(self, random, path):
        self.architecture = random.choice(list(KINDS.values()))
        data = self.sound(self.architecture)[2]
        self.notes = mutations.write_stored(random, path, data, favoured=["outline"] * 3)
        return [self.architecture, *self.notes]

    def use(self, random, path):
        llm, entry, _, answers = self.sound(self.architecture)
        llm.clear_cache()
        entry.write_bytes(path.read_bytes())
        prompt, fresh = random.choice(list(zip(self.PROMPTS, answers, strict=True)))
        # No check can tell other numbers, under a valid checksum, from the right ones.
        is_forged = any(
            note == "blob" or note.isdigit() for note in self.notes if type(note) is str
        )
        try:
            reply = self._ask(llm, prompt)
        except pl.ModelError:  # for a NaN
            assert is_forged
            raise
        except pl.Error as error:
            raise AssertionError(f"it raised {error!r}") from error
        assert _is_close(self._ask(llm, prompt, cache=False), fresh), "it left a trace"
        if not reply.usage.cached_tokens:
            assert is_forged or _is_close(reply, fresh)
            raise pl.StateError("it is a miss")

    def _ask(self, llm, prompt, **options):
        return llm.complete(prompt, max_tokens=1, logprobs=0, temperature=0, **options)


def _is_close(reply, other):
    pairs = zip(reply.logprobs, other.logprobs, strict=True)
    return all(abs(one.logprob - two.logprob) < 0.05 for one, two in pairs)


class ConversationOptions:
    """One with options, media and an adapter, from a file object."""

    def __init__(self):
        model = sound_model("llama")
        self._llm = pl.LLM(model, projector=tiny_projector("vision"), n_ctx=1024, threads=1)
        lora = write(new_path("lora.gguf"), *lora_parts("llama", ["blk.0.attn_q.weight"]))
        self._adapter, picture = pl.Adapter(model, lora), pl.Image(np.zeros((8, 8, 3), "u1"))
        messages = [
            {"role": "user", "content": [picture, pl.Video([picture]), "the"]},
            {"role": "assistant", "content": "at", "reasoning_content": "th"},
        ]
        each_ones = [
            {"adapters": {self._adapter: 0.5}, "logit_bias": {5: 1.0}, "stop": ["a"], "top_k": 3},
            {"schema": {"type": "integer"}, "now": datetime.datetime(2025, 1, 1), "priority": 1},
            {"grammar": 'root ::= "a"', "grammar_triggers": ["a", 5, re.compile("b")]},
            {"template": "chatml", "template_variables": {"a": 1}, "choices": ["a"], "timeout": 99},
            {"overflow": "drop_oldest", "cache_salt": "a", "regex": "a+", "thinking": False},
        ]
        self._saved = []
        for options in each_ones:
            self._llm.conversation("the", messages=messages, **options).save(file := io.BytesIO())
            contents = stored.read_from(io.BytesIO(file.getvalue()), "it", "conversation")
            self._saved.append((contents, json.loads(bytes(contents.sections["messages"]))))

    def write(self, random, path):
        (contents, document), notes = random.choice(self._saved), []
        donors = [each for _, each in self._saved]
        if random.random() < 0.5:
            document = mutations.grafted(random, document, notes, donors)
        else:
            options = [each["options"] for each in donors]
            document = document | {
                "options": mutations.grafted(random, document["options"], notes, options)
            }
        sections = contents.sections | {"messages": memoryview(json.dumps(document).encode())}
        stored.write(path, stored.Contents(contents.kind, contents.fingerprints, sections))
        return notes

    def use(self, random, path):
        talk = self._llm.load_conversation(io.BytesIO(path.read_bytes()))
        with suppress(pl.Error):
            talk.send("the", max_tokens=2, seed=0)
        talk.save(file := io.BytesIO())
        assert self._llm.load_conversation(io.BytesIO(file.getvalue())).messages == talk.messages
