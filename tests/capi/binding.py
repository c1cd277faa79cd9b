"""What `ffi` and `lib` say about themselves."""

from collections.abc import Iterator

from pyllama.capi import ffi, lib

NAMES = [name for name in dir(lib) if not name.startswith("_")]
FUNCTIONS = {
    name: ffi.typeof(getattr(lib, name))
    for name in NAMES
    if type(getattr(lib, name)).__name__ == "builtin_function_or_method"
}
TYPEDEFS = {name: ffi.typeof(name) for name in ffi.list_types()[0] if name != "FILE"}


def _has_body(struct: str) -> bool:
    # Some cffi builds abort when asked for the fields of an opaque struct.
    try:
        return ffi.sizeof(struct) > 0
    except ffi.error:
        return False


_TAGS = [f"struct {name}" for name in ffi.list_types()[1]]
STRUCTS = [ffi.typeof(tag) for tag in _TAGS if _has_body(tag)]


def declarations(enums: list[str]) -> dict[str, dict[str, str]]:
    """The binding in the form of `reference.Declarations`. cffi cannot list its enums."""
    found = {f"function {name}": {"type": spell(ctype)} for name, ctype in FUNCTIONS.items()}
    found |= {f"typedef {name}": {"type": spell(ctype)} for name, ctype in TYPEDEFS.items()}
    found |= {spell(struct): _struct_facts(struct) for struct in STRUCTS}
    constants = set(NAMES) - FUNCTIONS.keys()
    for enum in filter(None, map(_type_or_none, enums)):
        found[spell(enum)] = _storage(enum) | {name: _value(name) for name in enum.relements}
        constants -= enum.relements.keys()
    return found | {f"constant {name}": {"value": _value(name)} for name in constants}


def spell(ctype) -> str:
    """A type with no typedef or qualifier, read from left to right: `*[4]int64`."""
    if ctype.kind == "pointer":
        return f"*{spell(ctype.item)}"
    if ctype.kind == "array":
        return f"[{ctype.length}]{spell(ctype.item)}"
    if ctype.kind == "function":
        return f"*({', '.join(map(spell, ctype.args))}) -> {spell(ctype.result)}"
    if ctype.kind == "primitive" and ctype.cname != "char":
        return f"{number_kind(ctype)}{8 * ffi.sizeof(ctype)}"
    return ctype.cname


def number_kind(ctype) -> str:
    if kind := {"_Bool": "bool", "float": "float", "double": "float"}.get(ctype.cname):
        return kind
    return "int" if int(ffi.cast(ctype, -1)) < 0 else "uint"


def scalars(ctype, path: str = "") -> Iterator[tuple[str, object]]:
    """The path, such as `.ne[2]`, and the type of every scalar inside a type."""
    if ctype.kind == "struct":
        for name, field in ctype.fields:
            yield from scalars(field.type, f"{path}.{name}")
    elif ctype.kind == "array":
        for index in range(ctype.length):
            yield from scalars(ctype.item, f"{path}[{index}]")
    else:
        yield path, ctype


def scalar_values(value, ctype) -> Iterator[object]:
    """The values at `scalars(ctype)`."""
    if ctype.kind == "struct":
        for name, field in ctype.fields:
            yield from scalar_values(getattr(value, name), field.type)
    elif ctype.kind == "array":
        for item in value:
            yield from scalar_values(item, ctype.item)
    else:
        yield value


def _struct_facts(struct) -> dict[str, str]:
    facts = _storage(struct)
    for path, ctype in _members(struct):
        facts[f"type of {path}"] = spell(ctype)
        facts[f"offset of {path}"] = str(ffi.offsetof(struct, *path.split(".")))
    return facts


def _members(struct, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, field in struct.fields:
        if field.type.kind == "struct" and "$" in field.type.cname:  # cffi's mark for no name
            yield from _members(field.type, f"{prefix}{name}.")
        else:
            yield prefix + name, field.type


def _storage(ctype) -> dict[str, str]:
    return {"size": str(ffi.sizeof(ctype)), "alignment": str(ffi.alignof(ctype))}


def _value(name: str) -> str:
    value = getattr(lib, name)
    return str(value) if isinstance(value, int) else ffi.string(value).decode()


def _type_or_none(name: str):
    try:
        return ffi.typeof(name)
    except ffi.error:
        return None
