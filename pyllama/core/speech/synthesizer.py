"""Runs a speech model over one passage at a time."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pyllama._base.progress import Progress
from pyllama.capi import _native, ffi, lib
from pyllama.core.context.executor import Executor
from pyllama.core.context.fitting import Blueprint
from pyllama.core.media.audio import Audio
from pyllama.core.model import kinds
from pyllama.core.model.model import ModelFile, loaded
from pyllama.core.model.settings import ContextSettings
from pyllama.core.native import engine, threads
from pyllama.core.native.engine import Floats, Pointer
from pyllama.core.sampling.picker import Picker
from pyllama.core.speech.sampling import Sampling
from pyllama.core.speech.vocoder import Vocoder
from pyllama.errors import (
    ContextFullError,
    EngineError,
    InvalidArgumentError,
    ModelError,
    OutputError,
    UnsupportedError,
)

MAX_FRAMES = 2048
"""Several times what a passage takes, so a model that gets here has lost its way."""
_N_UBATCH = 512
_NOT_FOR_THIS_MODEL = 2
_REGION = re.compile(r"^([a-z]{2,3})[-_].*")  # which a template may know, and no pipeline does


class Delivery(NamedTuple):
    """How a passage is said. It has been checked."""

    voice: str | Audio | None
    language: str
    seed: int
    speed: float
    is_streamed: bool


class Synthesizer:
    """One thread uses it. Others may close the model, which waits for the step under way."""

    def __init__(
        self, model: ModelFile, path: Path, n_ctx: int, given: ContextSettings, progress: Progress
    ) -> None:
        self._model, self._parts = model, loaded(model)
        # A guided model reads each prompt a second time without its text.
        n_seq = 2 if kinds.setting(model, "classifier_free_guidance") is True else 1
        size = given.get("n_ubatch", min(given.get("n_batch", _N_UBATCH), _N_UBATCH))
        own = ContextSettings(embeddings=True, pooling="none", n_batch=size, n_ubatch=size)
        with ExitStack() as owned, self._parts.handle.lock:
            vocoder = Vocoder(model, path, given.get("threads"), size, progress)
            self.vocoder = owned.enter_context(vocoder)
            if tried := self._parts.loader.tried:
                count = min(usual := threads.count(None), given.get("threads", usual))
                tried.try_speech(path, model.weight_bytes + path.stat().st_size, count)
            blueprint = Blueprint(model, n_ctx, n_seq, n_ctx * n_seq, given | own)
            self.executor = owned.enter_context(Executor(blueprint))
            self._pipeline = self.vocoder.pipeline(context := self.executor.handle.pointer)
            owned.callback(self._pipeline.close)
            addresses = engine.address(context), engine.address(self._pipeline.pointer)
            self._steps = _native.SpeechSteps(*addresses)
            self._sampling = Sampling(model)
            # The others look each phoneme up, and never call the tokenizer.
            self._has_memory = self.executor.traits.kind != "none"
            controls = model.vocab.control_tokens if self._has_memory else ()
            spellings = (lib.llama_vocab_get_text(model.vocab.handle, token) for token in controls)
            self._controls = [*filter(None, map(engine.string, spellings))]
            self.close = owned.pop_all().close

    def say(self, text: str, delivery: Delivery) -> Iterator[Floats]:
        """After each step, the samples that it made, which are often none."""
        steps = self._steps_of(text, delivery)
        while True:
            with self._parts.handle.lock, self.executor.lock, engine.explained():
                _ = self._model.handle, self._pipeline.pointer
                self._require_weights()
                if (samples := next(steps, None)) is None:
                    return
            yield samples

    def _steps_of(self, text: str, delivery: Delivery) -> Iterator[Floats]:
        steps, nothing = self._steps, np.empty(0, np.float32)
        self._begin(text, delivery)
        while left := self._run(steps.read, min(self._room(), self.executor.traits.n_batch)):
            if left < 0:
                raise EngineError(f"the model failed to read the text: {engine.reason()}")
            yield nothing
        picker = Picker(self._sampling.stages, delivery.seed) if self._has_memory else None
        for _ in range(MAX_FRAMES):
            self._room()
            self._require(steps.frame, self._pick(picker) if picker else lib.LLAMA_TOKEN_NULL)
            if steps.has_ended:
                break
            yield self._collect() if delivery.is_streamed else nothing
        else:
            raise OutputError(f"the model did not come to the end of {text!r}: try another seed")
        if delivery.is_streamed:
            self._require(steps.flush)
        yield self._collect()

    def _begin(self, text: str, delivery: Delivery) -> None:
        lib.llama_memory_clear(lib.llama_get_memory(self.executor.handle.pointer), False)
        name = delivery.voice if isinstance(delivery.voice, str) else ""
        prompt = self.vocoder.prompt(self._plain(text), delivery.language, name).encode()
        code = _REGION.sub(r"\1", delivery.language).encode()
        # The struct only points at these.
        data, language = ffi.new("char[]", prompt), ffi.new("char[]", code)
        reference = self.vocoder.reference(delivery.voice)
        given: Pointer = ffi.new(
            "struct mtmd_helper_gen_audio_inp *", lib.mtmd_helper_gen_audio_inp_default()
        )
        given.prompt, given.prompt_len = data, len(prompt)
        given.lang, given.speaker_ref = language, reference
        given.top_k, given.top_p = self._sampling.top_k, self._sampling.top_p
        given.seed, given.speed = delivery.seed % lib.LLAMA_DEFAULT_SEED, delivery.speed
        given.stream, given.out_type = delivery.is_streamed, lib.MTMD_HELPER_GEN_AUDIO_OUTTYPE_PCM
        if status := self._run(self._steps.begin, engine.address(given)):
            kind = UnsupportedError if status == _NOT_FOR_THIS_MODEL else InvalidArgumentError
            raise kind(f"this cannot be said: {engine.reason()}")

    def _plain(self, text: str) -> str:
        """Several pipelines read control tokens in the text, so their spellings are broken up."""
        present = "|".join(re.escape(spelling) for spelling in self._controls if spelling in text)
        return re.sub(f"(?={present})(.)", r"\1 ", text) if present else text

    def _room(self) -> int:
        """Past it, some pipelines fall silent as if they had finished, and others abort."""
        memory = lib.llama_get_memory(self.executor.handle.pointer)
        used, most = lib.llama_memory_seq_pos_max(memory, 0) + 1, self.executor.traits.positions
        if used >= most:
            message = f"the voice, a passage and its sound need more than n_ctx, which is {most}"
            raise ContextFullError(message, most + 1, most)
        return most - used

    def _pick(self, picker: Picker) -> int:
        row = np.asarray(_native.logits(engine.address(self.executor.handle.pointer), -1))
        if damage := self.executor.damage_in(row):
            raise damage
        picker.accept([token := picker.choose(row)])
        return token

    def _collect(self) -> Floats:
        self._require(self._steps.collect)
        samples = np.frombuffer(self._steps.samples(), np.float32)
        if not np.isfinite(samples).all():
            raise ModelError(f"the sound has NaN: {self._model.path} or its projector is damaged")
        return samples.clip(-1, 1)

    def _require(self, step: Callable[..., int | None], *arguments: int) -> None:
        if self._run(step, *arguments):
            raise EngineError(f"the model failed to speak: {engine.reason()}")

    def _run(self, step: Callable[..., int | None], *arguments: int) -> int:
        status = step(*arguments)
        self._parts.files.are_lost |= status is None
        self._require_weights()
        return status or 0

    def _require_weights(self) -> None:
        if self._parts.loader.reads_in_place and self._parts.files.have_changed():
            raise self._parts.files.change()
