"""Seeded random-weight projectors, which turn media into input for any of the tiny models.

| Kind             | Embeddings                                      | The model reads them      |
|------------------|-------------------------------------------------|---------------------------|
| vision           | 16 an image, which is scaled to 32 by 32 pixels | as it reads text          |
| vision-noncausal | the same                                        | all at once               |
| vision-mrope     | one per 8 by 8 pixels, from 4 to 64 an image    | on a grid: needs qwen2vl  |
| vision-qwen3     | the same, and pairs of frames with their times  | on a grid: needs qwen35   |
| vision-gemma4    | one per 4 by 4 pixels, from 70 to 1,120         | all at once               |
| audio            | 12.5 a second at 16 kHz, in chunks of 4 seconds | as it reads text          |

All but "vision" put marker text around the embeddings, which the vocabulary spells as plain text.
"""

import functools
from pathlib import Path

from tiny.files import new_path, write
from tiny.weights import N_EMBD, Weights

WIDTH = 32
N_FF = 48  # mtmd takes a feed-forward layer as wide as its input for one stored back to front
IMAGE_SIZE = 32
PATCH_SIZE = 4
N_PATCHES = (IMAGE_SIZE // PATCH_SIZE) ** 2
N_MEL_BINS = 16
N_AUDIO_POSITIONS = 200  # one for each 20 ms of a chunk


def tiny_projector(kind: str, seed: int = 0) -> Path:
    """Return an mtmd projector's file. Calls share it: damage only a copy."""
    return _written(kind, seed)


@functools.cache
def _written(kind: str, seed: int) -> Path:
    projector = Weights("clip", seed)
    PROJECTORS[kind](projector)
    return write(new_path(f"mmproj-tiny-{kind}.gguf"), projector.fields, projector.tensors)


def _encoder(projector: Weights, modality: str, projector_type: str) -> None:
    projector.set("", projector_type=projector_type, use_silu=True)
    projector.set("", **{f"has_{modality}_encoder": True})
    projector.set(f"{modality}.", embedding_length=WIDTH, feed_forward_length=N_FF)
    projector.set(f"{modality}.", block_count=1, projection_dim=N_EMBD)
    projector.set(f"{modality}.attention.", head_count=1, layer_norm_epsilon=1e-5)
    layer = f"{modality[0]}.blk.0"
    for name in ("q", "k", "v", "out"):
        has_bias = name != "k" or modality == "vision"  # the audio encoder aborts on that one
        projector.linear(f"{layer}.attn_{name}", WIDTH, WIDTH, bias=has_bias)
    projector.linear(f"{layer}.ffn_up", WIDTH, N_FF, bias=True)
    projector.linear(f"{layer}.ffn_down", N_FF, WIDTH, bias=True)
    for name in (f"{layer}.ln1", f"{layer}.ln2", f"{modality[0]}.post_ln"):
        projector.norm(name, WIDTH, bias=True)


def _image_encoder(projector: Weights, projector_type: str, patch_size: int = PATCH_SIZE) -> None:
    _encoder(projector, "vision", projector_type)
    projector.set("vision.", image_size=IMAGE_SIZE, patch_size=patch_size)
    projector.set("vision.", image_mean=[0.5] * 3, image_std=[0.5] * 3)
    projector.convolution("v.patch_embd.weight", WIDTH, 3, patch_size, patch_size)


def _vision(projector: Weights) -> None:
    _image_encoder(projector, "janus_pro", 2 * PATCH_SIZE)  # it merges no patches
    projector.random("v.position_embd.weight", N_PATCHES // 4, WIDTH, std=0.3)
    projector.linear("mm.0", WIDTH, N_FF, bias=True)
    projector.linear("mm.1", N_FF, N_EMBD, bias=True)


def _noncausal_vision(projector: Weights) -> None:
    _image_encoder(projector, "gemma3")
    projector.set("vision.projector.", scale_factor=2)
    projector.random("v.position_embd.weight", N_PATCHES, WIDTH, std=0.3)
    projector.norm("mm.soft_emb_norm", WIDTH)
    projector.random("mm.input_projection.weight", WIDTH, N_EMBD, std=0.5 / WIDTH**0.5)


def _mrope_vision(projector: Weights, projector_type: str = "qwen2vl_merger") -> None:
    _image_encoder(projector, projector_type)
    token_area = (2 * PATCH_SIZE) ** 2
    projector.set("vision.", image_min_pixels=4 * token_area, image_max_pixels=64 * token_area)
    projector.convolution("v.patch_embd.weight.1", WIDTH, 3, PATCH_SIZE, PATCH_SIZE)
    projector.linear("mm.0", 4 * WIDTH, N_FF, bias=True)
    projector.linear("mm.2", N_FF, N_EMBD, bias=True)


def _qwen3_vision(projector: Weights) -> None:
    _mrope_vision(projector, "qwen3vl_merger")
    projector.random("v.patch_embd.bias", WIDTH, std=0.02)
    projector.random("v.position_embd.weight", N_PATCHES, WIDTH, std=0.3)
    projector.linear("v.blk.0.attn_qkv", WIDTH, 3 * WIDTH, bias=True)
    for name in [f"v.blk.0.attn_{part}.{kind}" for part in "qkv" for kind in ("weight", "bias")]:
        del projector.tensors[name]


def _gemma4_vision(projector: Weights) -> None:
    pixels = 3 * PATCH_SIZE**2
    _image_encoder(projector, "gemma4uv")
    projector.tensors.clear()
    projector.set("vision.", block_count=0)
    projector.set("vision.projector.", scale_factor=1)
    projector.linear("v.patch_embd", pixels, WIDTH, bias=True)
    projector.random("v.position_embd.weight", 2, 1120, WIDTH, std=0.3)
    for number, size in enumerate((pixels, WIDTH, WIDTH), 1):
        projector.norm(f"v.patch_norm.{number}", size, bias=True)
    projector.linear("mm.input_projection", WIDTH, N_EMBD)


def _audio(projector: Weights) -> None:
    # Whisper's other heirs pad every sound to 30 seconds, which is slow and dilutes it.
    _encoder(projector, "audio", "higgs_audio")
    projector.set("audio.", num_mel_bins=N_MEL_BINS)
    for name, n_in in {"a.conv1d.1": N_MEL_BINS, "a.conv1d.2": WIDTH}.items():
        projector.convolution(f"{name}.weight", WIDTH, n_in, 3, gain=2.0)
        projector.random(f"{name}.bias", WIDTH, 1, std=0.02)
    projector.random("a.position_embd.weight", N_AUDIO_POSITIONS, WIDTH, std=0.3)
    projector.convolution("a.downsample.conv.weight", WIDTH, 1, 3)
    projector.random("a.downsample.conv.bias", WIDTH, std=0.02)
    projector.linear("mm.a.mlp.1", WIDTH, N_FF, bias=True)
    projector.linear("mm.a.mlp.2", N_FF, N_EMBD, bias=True)


PROJECTORS = {
    "vision": _vision,
    "vision-noncausal": _noncausal_vision,
    "vision-mrope": _mrope_vision,
    "vision-qwen3": _qwen3_vision,
    "vision-gemma4": _gemma4_vision,
    "audio": _audio,
}
