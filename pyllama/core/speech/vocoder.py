"""A projector that makes sound: its voices, and the template that prepares a text for it."""

from pathlib import Path

from pyllama._base.progress import Progress
from pyllama.capi import _native, ffi, lib
from pyllama.core.media.audio import Audio, resampled
from pyllama.core.media.needs import ProjectorFile, ProjectorSettings
from pyllama.core.media.projector import Projector
from pyllama.core.model.model import ModelFile, loaded
from pyllama.core.native import engine
from pyllama.core.native.engine import Pointer
from pyllama.core.native.handle import Handle
from pyllama.errors import EngineError, InvalidArgumentError, UnsupportedError

_TEMPLATE = "tokenizer.chat_template.tts"
_SILENT = {
    lib.MTMD_GEN_AUDIO_TYPE_NONE: "makes no sound",
    lib.MTMD_GEN_AUDIO_TYPE_MOSHI: "answers speech, and reads no text",
    lib.MTMD_GEN_AUDIO_TYPE_YUE2: "makes music",
    lib.MTMD_GEN_AUDIO_TYPE_MINIMAX_MUSIC3: "makes music",
}
# Its template names the voice, and its pipeline would pass over a recording without a word.
_PROMPTED_VOICES = {lib.MTMD_GEN_AUDIO_TYPE_LFM3A: ("female", "male")}


class Vocoder(Projector):
    def __init__(
        self, model: ModelFile, path: Path, n_threads: int | None, n_ubatch: int, progress: Progress
    ) -> None:
        super().__init__(
            model, ProjectorFile(path), n_threads, ProjectorSettings(), n_ubatch, progress
        )
        with loaded(model).handle.lock:
            info = lib.mtmd_gen_audio_get_info(self.handle)
            if what := _SILENT.get(info.type):
                self.close()
                raise UnsupportedError(f"{model.path.name} cannot speak: {path.name} {what}")
            names = (lib.mtmd_gen_audio_voice_name(self.handle, i) for i in range(info.n_voices))
            self.rate = info.sample_rate
            self.voices = tuple(map(engine.string, names)) or _PROMPTED_VOICES.get(info.type, ())
            self.imitates = (
                lib.mtmd_support_audio(self.handle) and info.type not in _PROMPTED_VOICES
            )
            addresses = engine.address(model.handle), engine.address(self.handle)
            has_template = _TEMPLATE in model.metadata
            self._template = _native.SpeechTemplate(*addresses) if has_template else None

    def pipeline(self, context: Pointer) -> Handle:
        """What runs the model and this in turn. Freeing it does not touch the context."""
        with engine.explained():
            if not (pointer := lib.mtmd_helper_gen_audio_init(context, self.handle)):
                raise UnsupportedError(f"this model cannot speak so: {engine.reason()}")
        return Handle("Speaker", pointer, lib.mtmd_helper_gen_audio_free, self._handle)

    def prompt(self, text: str, language: str, voice: str) -> str:
        if self._template is None:
            return text
        _ = self.handle
        try:
            prompt = self._template.apply(text, language, voice)
        except EngineError as error:
            cause = str(error).rpartition("\nError: ")[2]  # after an excerpt of the template
            raise InvalidArgumentError(f"the model's template refuses this: {cause}") from None
        if not prompt.strip():
            raise InvalidArgumentError(f"the model's template finds nothing to say in {text!r}")
        return prompt

    def reference(self, voice: str | Audio | None) -> Pointer:
        """NULL where the model needs none."""
        if isinstance(voice, Audio):
            samples = resampled(voice, lib.mtmd_get_audio_sample_rate(self.handle))
            data = ffi.from_buffer("float[]", samples.data)
            bitmap = lib.mtmd_bitmap_init_from_audio(len(samples), data)
        else:
            bitmap = voice and lib.mtmd_gen_audio_get_voice(self.handle, voice.encode())
        return ffi.gc(bitmap, lib.mtmd_bitmap_free) if bitmap else ffi.NULL
