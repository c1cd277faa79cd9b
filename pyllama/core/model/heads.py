"""Draft heads: small networks that guess the next tokens from a model's hidden states.

An MTP head may be a part of the model's own file. Here a head is recognised, and held against its model.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from pyllama.capi import lib
from pyllama.core.model.files.header import Header
from pyllama.core.native.engine import Pointer
from pyllama.errors import ModelError, UnsupportedError

Kind = Literal["draft-mtp", "draft-eagle3", "draft-dflash"]
_KINDS: dict[str, Kind] = {
    "eagle3": "draft-eagle3",
    "dflash": "draft-dflash",
    "gemma4-assistant": "draft-mtp",
}
_CACHED = {  # the matrices whose outputs a cache holds, and the parameter that says in what type
    "attn_k.weight": "type_k",
    "attn_v.weight": "type_v",
    "attn_kv_a_mqa.weight": "type_k",
    "attn_qkv.weight": "type_k",  # with the queries, which errs on the safe side
}


class HeadFile(NamedTuple):
    path: Path
    header: Header
    kind: Kind

    @property
    def longest(self) -> int:
        """Of a draft. DFlash writes one in a single pass, and the others take a pass for each token."""
        return 7 if self.kind == "draft-dflash" else 2

    def cost(self, model: Header) -> float:
        """Of a draft, as a share of the time of the model's step, by the bytes that each reads."""
        own = self._own(model)
        size = _bytes_read(self.header, own)
        if "output.weight" not in own:  # it uses a table of embeddings, or the model's output
            size += _output_bytes(self.header if "token_embd.weight" in own else model)
        trunk = _bytes_read(model, (name for name in model.tensors if name.startswith("blk.")))
        passes = 1 if self.kind == "draft-dflash" else self.longest
        return passes * size / (trunk + _output_bytes(model))

    def memory(self, model: Header, params: Pointer) -> int:
        """Its cache beside a context with these parameters, and any weights that the model lacks."""
        is_inside, token_bytes = self.header is model, 0.0
        for name in self._own(model):
            if field := _CACHED.get(name.split(".", 2)[-1]):
                kind, width = getattr(params, field), self.header.tensors[name].shape[1]
                token_bytes += width * lib.ggml_type_size(kind) / lib.ggml_blck_size(kind)
        cache = int(token_bytes * params.n_ctx)
        if is_inside:
            return cache * (model.count("nextn_predict_layers") or 1)
        return cache + self.header.weight_bytes

    def _own(self, model: Header) -> list[str]:
        """The names of its tensors. In the model's file, they are those of the last layer."""
        start = _last(model) if self.header is model else ""
        return [name for name in self.header.tensors if name.startswith(start)]


def inside(path: Path, header: Header) -> HeadFile | None:
    has_one = f"{_last(header)}nextn.eh_proj.weight" in header.tensors
    return HeadFile(path, header, "draft-mtp") if has_one else None


def alone_in(path: Path, header: Header) -> HeadFile | None:
    """None if the file is a model that runs by itself."""
    if header.architecture in _KINDS:
        return HeadFile(path, header, _KINDS[header.architecture])
    has_trunk = any(name.startswith("blk.0.") for name in header.tensors)
    return None if has_trunk else inside(path, header)


def require_match(head: HeadFile, model: Header, n_layer: int, n_vocab: int) -> None:
    """The engine checks none of this, and would read out of bounds."""
    header, tensors = head.header, head.header.tensors
    if fault := header.fault():
        raise ModelError(f"{head.path} is damaged: {fault}")
    width = _stated(header, "target_hidden_size") or _stated(header, "embedding_length")
    if head.kind == "draft-mtp":
        width = _stated(header, "embedding_length_out") or width
    layers = _stated(header, "target_layers") or []
    table, last_layer = tensors.get("token_embd.weight"), n_layer - (head.kind == "draft-dflash")
    mask = header.metadata.get("tokenizer.ggml.mask_token_id", -1)
    faults = {
        f"it reads states of width {width}": width != _stated(model, "embedding_length"),
        f"it reads the layers {layers}": not isinstance(layers, list)
        or not all(type(layer) is int and 0 <= layer <= last_layer for layer in layers),
        "it reads no layer": head.kind != "draft-mtp" and not layers,
        "it has another vocabulary": bool(table and table.shape[1] != n_vocab)
        or not _maps_into(header, n_vocab),
        "its mask token is not in the vocabulary": head.kind == "draft-dflash"
        and mask not in range(n_vocab),
    }
    for fault in filter(faults.get, faults):
        raise UnsupportedError(f"the draft head {head.path} is for another model: {fault}")


def _maps_into(head: Header, n_vocab: int) -> bool:
    """A head may guess among fewer tokens, and hold the model's number for each."""
    if (table := head.tensors.get("d2t")) is None:
        return True
    tokens = np.fromfile(table.file, "<i8", table.size // 8, offset=table.offset)
    return table.type == lib.GGML_TYPE_I64 and bool(((tokens >= 0) & (tokens < n_vocab)).all())


def _stated(header: Header, key: str) -> object:
    return header.metadata.get(f"{header.architecture}.{key}")


def _last(header: Header) -> str:
    blocks = _stated(header, "block_count")
    return f"blk.{blocks - 1 if isinstance(blocks, int) else ''}."


def _bytes_read(header: Header, names: Iterable[str]) -> float:
    used, experts = _stated(header, "expert_used_count"), _stated(header, "expert_count")
    share = used / experts if isinstance(used, int) and isinstance(experts, int) and experts else 1
    layers = (name for name in names if "embd" not in name and "embed_tokens" not in name)
    return sum(header.tensors[name].size * (share if "_exps" in name else 1) for name in layers)


def _output_bytes(header: Header) -> int:
    matrix = header.tensors.get("output.weight") or header.tensors.get("token_embd.weight")
    return matrix.size if matrix else 0
