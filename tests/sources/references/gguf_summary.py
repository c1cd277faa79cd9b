"""A GGUF file in few enough bytes to keep as a fixture."""

import hashlib
import json

import gguf

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
KINDS = ("F32", "F16", "BF16", "Q8_0")
TINY_KINDS = ("F16", "Q8_0")
PUBLISHED = {
    "sentence-transformers/all-MiniLM-L6-v2": "F16",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "F16",
    "google/flan-t5-small": "F32",
}


def digest(data):
    return hashlib.sha256(data).hexdigest()[:12]


def metadata(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def summarize(path):
    """Each tensor's type, shape and hash, and each key's type and value (hashed, if long)."""
    reader = gguf.GGUFReader(path)
    keys = {key: describe_field(field) for key, field in reader.fields.items()}
    tensors = {tensor.name: describe_tensor(tensor) for tensor in reader.tensors}
    return {key: value for key, value in keys.items() if matters(key)}, tensors


def matters(key):
    """Leave out what only describes the file, and what the model card would add."""
    wanted = key == "general.architecture" or key.startswith("general.sampling.")
    return wanted or not key.startswith(("GGUF.", "general."))


def describe_field(field):
    text = json.dumps(field.contents())
    return f"{field.types[-1].name} {text if len(text) < 40 else digest(text.encode())}"


def describe_tensor(tensor):
    if tensor.name == "rope_freqs.weight":  # computed, so its last bit varies between machines
        return [round(float(value), 5) for value in tensor.data]
    shape = "x".join(str(n) for n in tensor.shape)
    return f"{tensor.tensor_type.name} {shape} {digest(tensor.data.tobytes())}"
