import numpy as np
from serving import running
from tiny_models import tiny_model
from tiny_projectors import tiny_projector

import pyllama as pl
from pyllama.chat.media_parts import to_part
from pyllama.server import create_app

GREEDY = {"temperature": 0, "max_tokens": 8}


def test_an_image_on_a_grid_and_a_video_reach_the_model():
    frames = np.random.default_rng(0).integers(0, 256, (4, 24, 40, 3), np.uint8)
    media, projector = (
        [pl.Image(frames[0]), pl.Video(frames, fps=1)],
        tiny_projector("vision-qwen3"),
    )
    with (
        pl.LLM(tiny_model("qwen35"), projector=projector, n_ctx=512, threads=1) as llm,
        running(create_app(llm)) as server,
    ):
        messages = [{"role": "user", "content": list(map(to_part, media))}]
        answer = server.openai.chat.completions.create(model="any", messages=messages, **GREEDY)
        expected = llm.chat(media, cache=False, **GREEDY)
        assert (
            answer.choices[0].message.content == expected.text != llm.chat(media[:1], **GREEDY).text
        )
        assert answer.usage.prompt_tokens == expected.usage.prompt_tokens
