"""Seeded damage to files, most of which leaves their outer structure whole, and so reaches deep."""

import hashlib
import json
import math
import struct
from dataclasses import replace

import gguf
import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFValueType
from tiny.files import Blocks, Encoded, blocks, encode, write

INTEGERS = [0, 1, 2, 3, 7, 31, 32, 33, 64, 255, 256, 513, 4096, 2**16, 2**24, 2**31 - 1, 2**31, -1]
FLOATS = [0.0, -1.0, 0.5, 1.0, 1e-30, 1e4, 1e30, math.inf, -math.inf, math.nan]
TEXTS = [
    "",
    " ",
    "\0",
    "a",
    "a b",
    "<0x>",
    "<0xZZ>",
    "<s>",
    "▁",
    "🦙",
    "x" * 3000,
    "{{",
    "{{ 1 // 0 }}",
]
NAMES = {
    "general.architecture": list(gguf.MODEL_ARCH_NAMES.values()),
    "tokenizer.ggml.model": ["llama", "gpt2", "bert", "t5", "rwkv", "none", "plamo2", "gemma4"],
    "tokenizer.ggml.pre": ["default", "llama3", "qwen2", "deepseek-llm", "tekken", "gpt-4o"],
    "projector_type": [v for k, v in vars(gguf.VisionProjectorType).items() if k.isupper()],
    "scaling.type": ["none", "linear", "yarn", "longrope"],
}
KEYS = [
    key
    for group in vars(gguf.Keys).values()
    for inner in ([group, *vars(group).values()] if isinstance(group, type) else [])
    for name, key in (vars(inner).items() if isinstance(inner, type) else [])
    if name.isupper() and isinstance(key, str)
]
# Those that the engine reads whatever the architecture.
COMMON = ("rope.", "expert_", "pooling", "causal", "_length", "sliding", "bias", "tokenizer.ggml.")


class Gguf:
    """A file's keys and tensors. Each public method is one kind of damage."""

    def __init__(self, random, fields, tensors):
        self._random, self._fields, self._alignment = random, dict(fields), 32
        self._tensors = {name: blocks(tensor) for name, tensor in tensors.items()}
        self._architecture = fields["general.architecture"]

    def change_value(self):
        key = self._key()
        self._fields[key] = self._like(key, self._fields[key])
        return key, self._fields[key]

    def change_type(self):
        key = self._key()
        self._fields[key] = self._anything()
        return key, self._fields[key]

    def remove_key(self):
        return (key := self._key()), self._fields.pop(key)

    def add_key(self):
        start = "clip." if self._architecture == "clip" else ("{arch}", "tokenizer.", "general.s")
        known = [key for key in KEYS if key.startswith((*np.atleast_1d(start), "adapter."))]
        common = [key for key in known if any(part in key for part in COMMON)]
        key = self._pick(self._pick([known, common])).replace("{arch}", self._architecture)
        floats = any(part in key for part in ("factor", "freq", "scale", "eps", "bias", "cap"))
        example = False if "add_" in key or "causal" in key else 1.0 if floats else 2
        self._fields[key] = self._pick([self._like(key, example)] * 3 + [self._anything()])
        return key, self._fields[key]

    def change_alignment(self):
        self._alignment = self._fields["general.alignment"] = self._pick([1, 2, 8, 16, 64])
        self._tensors = {"pad": blocks(np.ones(1, "f2")), **self._tensors}
        del self._tensors[self._pick(["pad", "pad", self._name()])]
        return self._alignment

    def change_tensor_type(self):
        name, kind = self._name(), self._pick([*GGML_QUANT_SIZES, 0, 1, 1, 30, 8, 8, 26])
        self._tensors[name] = self._tensor(kind, self._tensors[name].shape)
        return name, kind

    def change_shape(self):
        tensor = self._tensors[name := self._name()]
        shape = list(tensor.shape)
        axis = self._random.randrange(len(shape))
        shape[axis] = self._pick([0, 1, 32, shape[axis] + 1, shape[axis] // 2, shape[axis] * 2])
        shape = self._pick([shape, shape, tensor.shape[::-1], (2, *tensor.shape), shape[-1:]])
        self._tensors[name] = self._tensor(tensor.type, tuple(shape))
        return name, shape

    def remove_tensor(self):
        del self._tensors[name := self._name()]
        return name

    def add_tensor(self):
        tensor = self._tensors[name := self._name()]
        other = self._pick(list(gguf.TENSOR_NAMES.values())).format(bid=0, xid=0) + ".weight"
        sibling = name.replace("weight", self._pick(["bias", "scale"])).replace("1", "9")
        shape = self._pick([tensor.shape, tensor.shape[:1], (1,)])
        self._tensors[new := self._pick([other, sibling])] = self._tensor(0, shape)
        return new, shape

    def change_weights(self):
        tensor, value = self._tensors[name := self._name()], self._pick(FLOATS)
        data = np.float32(value).tobytes() * len(tensor.data)
        self._tensors[name] = replace(tensor, data=data[: len(tensor.data)])
        return name, value

    def _tensor(self, kind, shape):
        block, size = GGML_QUANT_SIZES[kind]
        return Blocks(kind, shape, self._random.randbytes(math.prod(shape) // block * size))

    def _like(self, key, value):
        """Another value of the same type."""
        if isinstance(value, list):
            items, at = list(value), self._random.randrange(len(value))
            items[at] = self._pick([self._like(key, items[at])] * 3 + [items[0]])
            if type(items[at]) is int:
                items[at] %= 2**31
            empty = Encoded(GGUFValueType.ARRAY, encode(value).data[:4] + bytes(8))
            return self._pick([items] * 6 + [value[: at + 1], value * 2, empty])
        if isinstance(value, bool):
            return self._random.random() < 0.5
        if isinstance(value, str):
            names = next((names for end, names in NAMES.items() if key.endswith(end)), TEXTS)
            return self._pick(self._pick([names, names, names, TEXTS]))
        if isinstance(value, float):
            return self._pick(FLOATS)
        if isinstance(value, int):
            near = [value + 1, value - 1, value * 2, value // 2]
            return self._pick(self._pick([INTEGERS, near])) % 2**32
        return self._anything()

    def _anything(self):
        number = self._pick(INTEGERS)
        whole = np.array(number).astype(self._pick(["u1", "i2", "i4", "u4", "i8", "u8"]))[()]
        value = self._pick([whole, self._pick(FLOATS), np.float64(1), True, self._pick(TEXTS)])
        listed = [
            number % 2**31 if value is whole else 1.0 if isinstance(value, np.generic) else value
        ]
        return self._pick([value, value, listed * self._pick([1, 2, 4, 600])])

    def _key(self):
        return self._pick([key for key in self._fields if self._fields[key] is not None])

    def _name(self):
        return self._pick(list(self._tensors))

    def _pick(self, choices):
        return self._random.choice(choices)


_GGUF_DAMAGE = {
    Gguf.change_value: 10,
    Gguf.add_key: 8,
    Gguf.change_tensor_type: 5,
    Gguf.change_type: 2,
    Gguf.remove_key: 2,
    Gguf.change_shape: 2,
    Gguf.remove_tensor: 1,
    Gguf.add_tensor: 2,
    Gguf.change_weights: 1,
    Gguf.change_alignment: 1,
}


def write_gguf(random, path, fields, tensors):
    """Write a damaged file, and return what was done to it."""
    file, notes = Gguf(random, fields, tensors), []
    count = random.choice([0, 1, 1, 1, 1, 1, 2, 2])
    for damage in random.choices(list(_GGUF_DAMAGE), list(_GGUF_DAMAGE.values()), k=count):
        notes.append((damage.__name__, damage(file)))
    write(path, file._fields, file._tensors, file._alignment)
    if not count:
        data = path.read_bytes()
        header = len(data) - sum(len(tensor.data) for tensor in file._tensors.values())
        path.write_bytes(damaged_bytes(random, data, header, notes))
    return notes


def damaged_bytes(random, data, within, notes):
    at = random.randrange(max(min(within, len(data)), 1))
    number = (random.choice(INTEGERS) % 2**32).to_bytes(4, "little")
    aligned = at - at % 4
    start, stop, new = random.choice(
        [(at, at + 1, random.randbytes(1))] * 3
        + [(aligned, aligned + 4, number)] * 4
        + [(at, at + 4, number), (at, at + 8, b"\xff" * 8), (at, at, b"\0"), (at, len(data), b"")]
    )
    notes.append(("bytes", start, stop, new))
    return data[:start] + new + data[stop:]


def write_stored(random, path, data, favoured=()):
    """Any stored file. Most get a valid checksum again, as a faulty writer's would."""
    notes = []
    if random.random() < 0.1:
        path.write_bytes(damaged_bytes(random, data, random.choice([60, len(data)]), notes))
        return notes
    offset = 48 + struct.unpack_from("<I", data, 44)[0]
    header, sections = json.loads(data[48:offset]), {}
    for name, size in header["sections"]:
        sections[name], offset = data[offset : offset + size], offset + size
    names = [*sections, *favoured, "blob", "blob"] + ["messages"] * 3 * ("messages" in sections)
    for name in dict.fromkeys(random.choices(names, k=random.choice([1, 1, 1, 2]))):
        notes.append(name)
        sections[name] = _damaged_section(random, name, sections[name], notes)
    header["sections"] = [[name, len(section)] for name, section in sections.items()]
    if random.random() < 0.15:
        header = damaged_json(random, header, notes)
    text = json.dumps(header).encode()
    body = struct.pack("<I", len(text)) + text + b"".join(sections.values())
    path.write_bytes(data[:12] + hashlib.sha256(body).digest() + body)
    return notes


def _damaged_section(random, name, data, notes):
    if name == "messages" and random.random() < 0.9:
        return json.dumps(damaged_json(random, json.loads(data), notes)).encode()
    if name != "blob" and not name.isdigit():  # a checkpoint is named by its position
        return damaged_bytes(random, data, len(data), notes)
    # Its counts, positions and types are small integers, which lie among many floats.
    words = np.frombuffer(data[: len(data) // 4 * 4], "<u4")
    at = 4 * random.choice([0, *np.flatnonzero(words < 1000).tolist()])
    notes.append(at)
    return data[:at] + damaged_bytes(random, data[at:], 4, notes)


def damaged_json(random, value, notes):
    if value and isinstance(value, dict | list) and random.random() < 0.9:
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        notes.append(key)
        if random.random() < 0.1:
            del value[key]
        else:
            value[key] = damaged_json(random, value[key], notes)
        return value
    if value and isinstance(value, str) and random.random() < 0.4:
        return damaged_bytes(random, value.encode(), len(value), notes).decode("latin-1")
    others = [None, True, [], {}, [value], {"raw": value}, "\ud800", 10**30, "system", "tool"]
    notes.append(
        ("json", new := random.choice(random.choice([INTEGERS, FLOATS, TEXTS, others, others])))
    )
    return new


_ODD_JSON = [
    None,
    True,
    False,
    [],
    {},
    [[]],
    [None],
    [{}],
    {"": {}},
    10**30,
    10**400,
    -(2**63),
    2**53 + 1,
]
_ODD_TEXTS = [*TEXTS, "\ud800", "a\udc80", "\n", "#", "/", "(", "[", "\\", '"', "'", "²", "{}", "0"]


def grafted(random, document, notes, donors=()):
    """A copy of JSON with a few changes. Most reuse its own parts and the donors', and so pass far."""
    root = [json.loads(json.dumps(document))]
    parts = [(key, parent[key]) for parent, key in _places([document, *donors])]
    for _ in range(random.choice([1, 1, 2, 3])):
        parent, key = random.choice(list(_places(root))[1:] or [(root, 0)])
        new_key, part = random.choice(parts)
        odd = random.choice(random.choice([INTEGERS, FLOATS, _ODD_TEXTS, _ODD_JSON, _ODD_JSON]))
        alike = [value for name, value in parts if name == key] or [part]
        if isinstance(text := parent[key], str) and random.random() < 0.5:
            at = random.randint(0, len(text))
            odd = text[:at] + random.choice(_ODD_TEXTS) + text[at + random.choice([0, 1, 9999]) :]
        change = random.choice(
            ["odd"] * 4 + ["alike"] * 3 + ["add"] * 3 + ["other", "remove", "key"]
        )
        value = {"odd": odd, "alike": random.choice(alike)}.get(change, part)
        if change == "key":
            new_key, value = random.choice(_ODD_TEXTS), parent[key]
        value = json.loads(json.dumps(value))
        if change == "remove" and parent is not root:
            del parent[key]
        elif change not in ("add", "key"):
            parent[key] = value
        elif isinstance(parent, dict):
            parent[key := str(new_key)] = value
        else:
            parent.insert(key, json.loads(json.dumps(random.choice(parent))))
        notes.append((change, key, value))
    return root[0]


def _places(value):
    """Each container in it, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
