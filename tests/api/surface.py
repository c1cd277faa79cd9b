"""Everything that a program can rely on, as facts about the names that the manual shows.

Run this file to record additions in released.txt. It never removes a fact.
"""

import dataclasses
import dis
import functools
import importlib
import inspect
import re
import typing
from collections import defaultdict
from pathlib import Path

import click
import typing_extensions

RELEASED = Path(__file__).with_name("released.txt")
REFERENCE = Path(__file__).parents[2] / "docs" / "reference"
HIDDEN = {"pl.Turn.give_way"}  # for Conversation alone, so the reference filters it out
MODULES = ["", ".backends", ".capi", ".compat", ".mcp", ".ray", ".samplers", ".server", ".sources"]
MODULES += [".compat.llama_cpp", ".langchain", ".prometheus", ".testing"]
PROTOCOLS = {
    f"__{name}__"
    for name in [
        "enter",
        "aenter",
        "iter",
        "aiter",
        "next",
        "anext",
        "len",
        "getitem",
        "call",
        "await",
    ]
}
REQUIRED = "required:"
# Users get these from other calls, so their constructors are private, as results' are.
RECEIVED = {
    f"pl.{name}"
    for name in [
        "Conversation",
        "Memory",
        "ModelInfo",
        "State",
        "StatusStream",
        "Stream",
        "Turn",
        "Vocab",
        "testing.ScriptedLLM",
    ]
}


def current():
    facts = defaultdict(set)
    for source in (python_facts(), command_facts(), route_facts()):
        for name, *about in source:
            facts[name].update(fact.replace(" ", "") for fact in about)
    return facts


def shown(facts):
    """Those that the reference generates, and those whose own name is a word of the manual's code."""
    root = Path(__file__).parents[2]
    manual = "".join(p.read_text("utf-8") for p in [root / "README.md", *root.glob("docs/**/*.md")])
    words = set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`.*?`", manual))))

    def is_shown(name):
        *owners, own = re.findall(r"\w+", name)
        is_written = (owners[-1] if own in PROTOCOLS else own) in words or name[0].isupper()
        return name not in HIDDEN and (is_written or is_generated(name))

    return {name: about for name, about in facts.items() if is_shown(name)}


def is_generated(name):
    """Whether a directive of the reference names it, or what it is a member or a subcommand of."""
    return any(re.match(rf"{re.escape(owner)}($|[. ])", name) for owner in directives())


@functools.cache
def directives():
    pages = "".join(page.read_text("utf-8") for page in REFERENCE.glob("*.md"))
    objects = [f"pl.{path}" for path in re.findall(r"(?m)^::: pyllama\.(\S+)", pages)]
    return objects + re.findall(r":prog_name: (\w+)", pages)


def released():
    lines = RELEASED.read_text("utf-8").splitlines()
    return {name: set(about.split()) for name, _, about in (line.partition(" |") for line in lines)}


def breaks(old, new):
    """All that was true stays so, except that what was required may stop being so."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys():
        found += [f"{name} lost {f}" for f in old[name] - new[name] if not f.startswith(REQUIRED)]
        found += [f"{name} gained {f}" for f in new[name] - old[name] if f.startswith(REQUIRED)]
    return sorted(found)


def python_facts():
    for suffix in MODULES:
        module = importlib.import_module(f"pyllama{suffix}")
        for name in module.__all__:
            yield from object_facts(f"pl{suffix}.{name}", getattr(module, name))


def object_facts(name, value):
    if typing_extensions.is_typeddict(value):
        yield name, *keys_of(value)
    elif inspect.isclass(value):
        yield from class_facts(name, value)
    elif isinstance(value, property):
        yield name, "attribute", *(["settable"] if value.fset else [])
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield name, "async" if inspect.iscoroutinefunction(value) else "sync"
        forms = [set(signature_facts(f)) for f in typing_extensions.get_overloads(value) or [value]]
        optional = {f for f in set.union(*forms) - set.intersection(*forms) if REQUIRED in f}
        yield name, *(set.union(*forms) - optional)
    else:
        yield name, "attribute"


def class_facts(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("pyllama")]
    if name == "pl.testing.ScriptedLLM":  # the rest is recorded for LLM
        ours = [cls]
    if issubclass(cls, Exception):
        yield name, *(f"is:{base.__name__}" for base in cls.__mro__[1:-3])
    elif issubclass(cls, tuple):
        yield name, *(f"{index}:{field}" for index, field in enumerate(cls._fields))
    elif name not in RECEIVED and not (dataclasses.is_dataclass(cls) and ".samplers." not in name):
        yield name, *signature_facts(cls.__init__)
    for base in ours:
        steps = dis.get_instructions(base.__init__) if "__init__" in vars(base) else ()
        assigned = (step.argval for step in steps if step.opname == "STORE_ATTR")
        for member in (*vars(base), *inspect.get_annotations(base), *assigned):
            if member in ("model_config", "model_post_init"):  # pydantic puts them on each class
                continue
            if not member.startswith("_") or member in PROTOCOLS:
                yield from object_facts(f"{name}.{member}", getattr(cls, member, None))
                yield f"{name}.{member}", *choices_of("", inspect.get_annotations(base).get(member))


def signature_facts(function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for index, p in enumerate(parameters):
        if p.kind is p.VAR_KEYWORD:
            yield from keywords_of(function, p.annotation)
        elif p.kind is p.VAR_POSITIONAL:
            yield "*"
        else:
            yield from [f"{index}:{p.name}"] if p.kind is not p.KEYWORD_ONLY else [p.name]
            yield from choices_of(p.name, p.annotation)
            if p.default is p.empty:
                yield REQUIRED + p.name
            elif isinstance(p.default, bool | int | float | str | tuple | None):
                yield f"{p.name}={p.default!r}"


def choices_of(name, annotation):
    """The values of each `Literal` in it."""
    if typing.get_origin(annotation) is typing.Literal:
        return [f"{name}~{value}" for value in typing.get_args(annotation)]
    return [fact for part in typing.get_args(annotation) for fact in choices_of(name, part)]


def keys_of(table):
    return [f for key, hint in table.__annotations__.items() for f in (key, *choices_of(key, hint))]


def keywords_of(function, annotation):
    if isinstance(annotation, str):
        annotation = eval(
            annotation, vars(typing_extensions) | inspect.unwrap(function).__globals__
        )
    tables = typing.get_args(annotation)
    return keys_of(tables[0]) if tables and typing_extensions.is_typeddict(tables[0]) else ["**"]


def command_facts(command=None, name="pyllama"):
    from pyllama.cli import commands

    command = command or commands
    yield (name,)
    arguments = [param for param in command.params if isinstance(param, click.Argument)]
    for param in command.params:
        spellings = [f"#{arguments.index(param)}"] if param in arguments else param.opts
        yield name, *spellings, *param.secondary_opts
        yield name, *(f"{spellings[-1]}={choice}" for choice in getattr(param.type, "choices", ()))
        if type(param.default) in (int, float, str):
            yield name, f"{spellings[-1]}:={param.default}"
        if param.required:
            yield name, REQUIRED + spellings[-1]
    for part, inner in getattr(command, "commands", {}).items():
        yield from command_facts(inner, f"{name} {part}")


def route_facts():
    from tiny_models import KINDS, tiny_model

    import pyllama as pl
    from pyllama.server import create_app

    with pl.LLM(tiny_model(KINDS["attention"]), n_ctx=64, threads=1) as llm:
        schema = create_app(llm).openapi()
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            content = operation.get("requestBody", {}).get("content", {})
            body = content.get("application/json", {}).get("schema", {})
            if "$ref" in body:
                body = schema["components"]["schemas"][body["$ref"].rpartition("/")[2]]
            required = (REQUIRED + field for field in body.get("required", ()))
            yield f"{method.upper()} {path}", *body.get("properties", ()), *required


if __name__ == "__main__":
    import sys

    sys.path.insert(0, str(Path(__file__).parents[1]))
    facts = current()
    if RELEASED.exists() and (found := breaks(released(), facts)):
        sys.exit("\n".join(found))
    lines = (
        " ".join([name, "|", *sorted(about)]) + "\n" for name, about in sorted(shown(facts).items())
    )
    RELEASED.write_text("".join(lines), encoding="utf-8", newline="\n")
