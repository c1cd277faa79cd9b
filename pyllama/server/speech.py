"""The route that speaks."""

from pyllama.core.media import sound_files
from pyllama.dialects import speech
from pyllama.dialects.speech import SpeechRequest
from pyllama.server.exchange import Answer, Events
from pyllama.server.service import Visit
from pyllama.speech.speaker import Speaker
from pyllama.speech.stream import SpeechStream


async def speak(visit: Visit[Speaker], request: SpeechRequest) -> Answer:
    """Read a text aloud. `pcm` is sent as it is made, and the other formats when they are whole."""
    speaker, name = visit.task, request.response_format
    visit.exchange.sound_type = speech.MEDIA_TYPES[name]
    stream = speaker.stream(
        request.input,
        voice=speech.voice_of(request, speaker.voices),
        language=request.language,
        seed=request.seed,
        speed=request.speed,
    )
    visit.exchange.held.enter_context(stream)
    if name == "pcm":
        return _raw(stream, speaker.rate)
    pieces, kind = [piece.samples async for piece in stream], sound_files.FORMATS[name]
    return await visit.service.off_loop(lambda: sound_files.encoded(pieces, speaker.rate, kind))


async def _raw(stream: SpeechStream, rate: int) -> Events:
    convert = sound_files.Converter(rate, speech.PCM_RATE)
    async for piece in stream:
        yield convert(piece.samples).astype("<i2").tobytes()
    yield convert.rest().astype("<i2").tobytes()
