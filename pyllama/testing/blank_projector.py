"""The blank model's projector, with which a request may hold images and audio."""

from pathlib import Path

import gguf
import numpy as np

from pyllama.testing import blank_weights
from pyllama.testing.blank_weights import WIDTH

_INNER = 2 * WIDTH  # the engine takes a square feed-forward layer for one stored back to front
_IMAGE, _PATCH = 16, 8
_MEL_BINS, _AUDIO_POSITIONS = 16, 200


def write(file: Path) -> None:
    writer = gguf.GGUFWriter(file, "clip")
    writer.add_vision_use_silu(True)
    _add_encoder(writer, "vision", "janus_pro")
    writer.add_vision_image_size(_IMAGE)
    writer.add_vision_patch_size(_PATCH)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    _add_encoder(writer, "audio", "higgs_audio")
    writer.add_audio_num_mel_bins(_MEL_BINS)
    kernels = {
        "v.patch_embd.weight": [WIDTH, 3, _PATCH, _PATCH],
        "a.conv1d.1.weight": [WIDTH, _MEL_BINS, 3],
        "a.conv1d.2.weight": [WIDTH, WIDTH, 3],
        "a.downsample.conv.weight": [WIDTH, 1, 3],
    }
    others = {
        "v.position_embd.weight": [(_IMAGE // _PATCH) ** 2, WIDTH],
        "a.position_embd.weight": [_AUDIO_POSITIONS, WIDTH],
        "a.conv1d.1.bias": [WIDTH, 1],
        "a.conv1d.2.bias": [WIDTH, 1],
        "a.downsample.conv.bias": [WIDTH],
        **_feed_forward("mm.0", "mm.1"),
        **_feed_forward("mm.a.mlp.1", "mm.a.mlp.2"),
    }
    blank_weights.add(writer, kernels, np.float16)
    blank_weights.add(writer, others)
    blank_weights.write(writer)


def _add_encoder(writer: gguf.GGUFWriter, modality: str, kind: str) -> None:
    writer.add_bool(f"clip.has_{modality}_encoder", True)
    writer.add_string(f"clip.{modality}.projector_type", kind)
    writer.add_float32(f"clip.{modality}.attention.layer_norm_epsilon", 1e-5)
    sizes = {"embedding_length": WIDTH, "projection_dim": WIDTH, "feed_forward_length": _INNER}
    for key, size in {**sizes, "block_count": 1, "attention.head_count": 1}.items():
        writer.add_uint32(f"clip.{modality}.{key}", size)
    layer = f"{modality[0]}.blk.0"
    norms = (f"{layer}.ln1", f"{layer}.ln2", f"{modality[0]}.post_ln")
    shapes = {
        **{f"{layer}.attn_{name}.weight": [WIDTH, WIDTH] for name in ("q", "k", "v", "out")},
        **{f"{layer}.attn_{name}.bias": [WIDTH] for name in ("q", "v", "out")},
        **{f"{norm}.{part}": [WIDTH] for norm in norms for part in ("weight", "bias")},
        **_feed_forward(f"{layer}.ffn_up", f"{layer}.ffn_down"),
    }
    blank_weights.add(writer, shapes)


def _feed_forward(up: str, down: str) -> dict[str, list[int]]:
    return {
        f"{up}.weight": [_INNER, WIDTH],
        f"{up}.bias": [_INNER],
        f"{down}.weight": [WIDTH, _INNER],
        f"{down}.bias": [WIDTH],
    }
