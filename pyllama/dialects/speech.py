"""OpenAI's request for speech."""

from collections.abc import Collection
from typing import Literal

from pydantic import Field

from pyllama.dialects.fields import ModelRequest

MAX_CHARACTERS = 4096
PCM_RATE = 24_000  # raw samples cannot say what theirs is
MEDIA_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}
_OPENAIS_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"


class SpeechRequest(ModelRequest):
    ignored = (*ModelRequest.ignored, "instructions")  # as by OpenAI's own tts-1

    input: str = Field(max_length=MAX_CHARACTERS)
    voice: str | None = None
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm"] = "mp3"
    speed: float = Field(1.0, ge=0.25, le=4)
    stream_format: Literal["audio"] = "audio"
    # The rest are not OpenAI's.
    language: str | None = None
    seed: int | None = None


def voice_of(request: SpeechRequest, voices: Collection[str]) -> str | None:
    """Clients insist on a voice, and often on one of OpenAI's. That stands for the default."""
    asked = (request.voice or "default").casefold()
    is_own = asked in map(str.casefold, voices)
    return request.voice if is_own or asked not in ("default", *_OPENAIS_VOICES.split()) else None
