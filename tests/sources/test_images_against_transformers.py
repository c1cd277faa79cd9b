"""A model with eyes, saved by transformers and opened as a user would, sees as it does there."""

import numpy as np
import pytest
from sources.references.built_by_transformers import SEEING, save
from sources.references.tiny_checkpoints import write_json
from support import EXACT, log_softmax, needs_torch

import pyllama as pl

pytestmark = needs_torch

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 20}
TOLERANCE = 0.02  # a projector is converted to F16
GEMMA_TOKENS = 70


def picture(seed, height, width):
    """Blocks of colour, since noise looks alike everywhere once it is pooled."""
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 16, width // 16, 3), np.uint8)
    return blocks.repeat(16, axis=0).repeat(16, axis=1)


class Reference:
    """transformers' processors need torchvision, so this lays a prompt out as they do."""

    def __init__(self, recipe, folder):
        import transformers

        self.model, self.tokenizer = save(recipe, folder)
        self.start, self.pad, self.end = self.tokenizer.convert_tokens_to_ids(list(recipe.markers))
        self.model.config.image_token_id = self.pad
        self.is_gemma = recipe.architecture == "gemma4"
        if self.is_gemma:
            self.processor = transformers.Gemma4ImageProcessorPil(max_soft_tokens=GEMMA_TOKENS)
        else:
            patch = self.model.config.vision_config.patch_size
            self.processor = transformers.Qwen2VLImageProcessorPil(patch_size=patch)
        write_json(folder / "processor_config.json", {"image_processor": self.processor.to_dict()})

    def text(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def marked(self, count, pad):
        return [self.start, *[pad] * int(count), self.end]

    def with_images(self, parts):
        images = [part for part in parts if not isinstance(part, str)]
        inputs = dict(self.processor(images, return_tensors="pt"))
        if self.is_gemma:
            counts = iter(inputs.pop("num_soft_tokens_per_image"))
        else:
            counts = iter(inputs["image_grid_thw"].prod(dim=1) // 4)
        pieces = (
            self.text(part) if isinstance(part, str) else self.marked(next(counts), self.pad)
            for part in parts
        )
        return [token for piece in pieces for token in piece], inputs

    def with_video(self, frames, fps, question):
        import torch

        stills = self.processor(list(frames), return_tensors="pt")
        (_, rows, columns), pairs = stills["image_grid_thw"][0].tolist(), len(frames) // 2
        # A still fills both moments of each patch.
        patches = stills["pixel_values"].view(pairs, 2, rows * columns, 3, 2, -1)[..., 0, :]
        inputs = {
            "pixel_values_videos": patches.permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1),
            "video_grid_thw": torch.tensor([[pairs, rows, columns]]),
        }
        tokens = []
        for pair in range(pairs):
            tokens += self.text(f"<{(2 * pair + 0.5) / fps:.1f} seconds>")
            tokens += self.marked(rows * columns // 4, self.pad)
        self.model.config.image_token_id, self.model.config.video_token_id = -1, self.pad
        return tokens + self.text(question), inputs

    def error(self, reply, tokens, inputs):
        import torch

        assert reply.usage.prompt_tokens == len(tokens)
        ids = torch.tensor([tokens + reply.tokens[:-1]])
        kinds = (ids == self.pad) * (2 if "video_grid_thw" in inputs else 1)
        with torch.no_grad():
            output = self.model(input_ids=ids, mm_token_type_ids=kinds, use_cache=False, **inputs)
        rows = log_softmax(output.logits[0, len(tokens) - 1 :].numpy())
        return max(
            abs(row[token] - logprob)
            for row, entry in zip(rows, reply.logprobs, strict=True)
            for token, logprob in entry.top
        )


@pytest.mark.parametrize("name", SEEING)
def test_images_and_videos_give_the_logits_of_transformers(name, tmp_path):
    theirs = Reference(SEEING[name], folder := tmp_path / "tuned")
    # transformers scales each image to fill Gemma's budget, and the engine only into its limits.
    wide, tall = picture(0, 336, 480), picture(1, 480, 336)
    parts = ["Look", wide, "and then at", tall, "now"]
    budget = {"image_max_tokens": GEMMA_TOKENS} if theirs.is_gemma else {}
    with pl.LLM(f"{folder}:F32", n_ctx=1024, **budget, **EXACT) as llm:
        prompt = [part if isinstance(part, str) else pl.Image(part) for part in parts]
        reply = llm.complete(prompt, **GREEDY)
        tokens, inputs = theirs.with_images(parts)
        tokens = llm.tokenize("").tokens + tokens
        assert theirs.error(reply, tokens, inputs) < TOLERANCE
        _, mirrored = theirs.with_images([wide[:, ::-1].copy(), tall])
        assert theirs.error(reply, tokens, mirrored) > 5 * TOLERANCE

        if name in ("qwen3.5", "qwen3-vl"):
            frames = np.stack([picture(seed, 96, 160) for seed in range(6)])
            reply = llm.complete([pl.Video(frames, fps=2), "What moves?"], **GREEDY)
            assert theirs.error(reply, *theirs.with_video(frames, 2, "What moves?")) < TOLERANCE
