"""Writes the benchmarks' GGUF files, and cuts a real model down to its first layers."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import peers


def cached(name: str) -> Path:
    folder = peers.folder() / "shapes"
    folder.mkdir(exist_ok=True)
    return folder / f"{name}.gguf"


@contextlib.contextmanager
def writing(path: Path, architecture: str) -> Iterator[gguf.GGUFWriter]:
    """The file appears only when it is whole."""
    partial = path.with_suffix(".partial")
    with contextlib.closing(gguf.GGUFWriter(partial, architecture)) as writer:
        yield writer
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    partial.replace(path)


def copy_fields(
    reader: gguf.GGUFReader, writer: gguf.GGUFWriter, wanted: Callable[[str], bool]
) -> None:
    for name, field in reader.fields.items():
        if wanted(name):
            writer.add_key_value(name, field.contents(), *field.types[:2])


def add_scaled_vocabulary(writer: gguf.GGUFWriter, real_size: int, share: float) -> int:
    """Made-up tokens, as few as leave the output head its real share of the work. Returns how many."""
    size = 128 * round(real_size * share / 128)  # as real sizes are, which kernels rely on
    kinds = {"<unk>": gguf.TokenType.UNKNOWN}
    kinds |= dict.fromkeys(["<s>", "</s>"], gguf.TokenType.CONTROL)
    kinds |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    kinds |= {f"▁{index}": gguf.TokenType.NORMAL for index in range(len(kinds), size)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_token_scores([0.0] * size)
    return size


def first_layers(model: Path, name: str, layers: int, context: int) -> Path:
    """A real model's own weights, in few enough layers that a deep cache fills quickly."""
    if (path := cached(f"{name}-{layers}")).exists():
        return path
    reader = gguf.GGUFReader(model)
    architecture = reader.fields["general.architecture"].contents()
    share = layers / reader.fields[f"{architecture}.block_count"].contents()
    replaced = ("block_count", "context_length", "vocab_size")
    with writing(path, architecture) as writer:
        copy_fields(
            reader, writer, lambda key: key.startswith(architecture) and not key.endswith(replaced)
        )
        writer.add_block_count(layers)
        writer.add_context_length(context)
        tokens = len(reader.fields["tokenizer.ggml.tokens"].data)
        kept = add_scaled_vocabulary(writer, tokens, share)
        for tensor in reader.tensors:
            if tensor.name in ("token_embd.weight", "output.weight"):
                writer.add_tensor(tensor.name, tensor.data[:kept], raw_dtype=tensor.tensor_type)
            elif not tensor.name.startswith("blk.") or int(tensor.name.split(".")[1]) < layers:
                writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    return path
