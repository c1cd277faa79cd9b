"""The docstrings are the manual's reference, so they must be there and be true."""

import ast
import dataclasses
import functools
import importlib
import inspect
import itertools
import json
import re
import textwrap

import docstring_parser
import surface
import typing_extensions
from support import SMOLLM, run_python

from pyllama.core.model.settings import ContextSettings, ModelSettings
from pyllama.ray.stages import StageOptions
from pyllama.samplers import Stage

TABLES = [ModelSettings, ContextSettings, StageOptions]  # public as keywords, and not by name


def public_objects():
    """Each class and function once, under the first of its names."""
    found = {}
    for suffix in (suffix for suffix in surface.MODULES if suffix != ".capi"):
        module = importlib.import_module(f"pyllama{suffix}")
        for name in module.__all__:
            if inspect.isclass(value := getattr(module, name)) or inspect.isfunction(value):
                found.setdefault(value, f"pl{suffix}.{name}")
    return {name: value for value, name in found.items()}


def own_docstring(value):
    """Not the signature that a dataclass or a named tuple makes up."""
    return ast.get_docstring(definition(value)) if inspect.isclass(value) else value.__doc__


@functools.cache
def definition(cls):
    return ast.parse(inspect.getsource(cls)).body[0]


def field_docstrings(cls):
    """With those of its bases, which a TypedDict names only in its source."""
    found, scope = {}, vars(inspect.getmodule(cls))
    for base in (scope.get(ast.unparse(base)) for base in definition(cls).bases):
        if inspect.isclass(base) and base.__module__.startswith("pyllama"):
            found |= field_docstrings(base)
    for node, following in itertools.pairwise(definition(cls).body):
        if isinstance(node, ast.AnnAssign) and isinstance(following, ast.Expr):
            found[node.target.id] = following.value.value
    return found | entries(own_docstring(cls), "attribute")


def entries(docstring, section):
    parsed = docstring_parser.parse(docstring or "", docstring_parser.Style.GOOGLE)
    return {p.arg_name.lstrip("*"): p.description for p in parsed.params if p.args[0] == section}


def members(name, cls):
    if typing_extensions.is_typeddict(cls):
        return list(cls.__annotations__)
    names = {member.removeprefix(f"{name}.") for member, *_ in surface.class_facts(name, cls)}
    return sorted(names - {name} - surface.PROTOCOLS)


def docstrings():
    """Each public name, with its docstring and what it stands for."""
    for name, value in (public_objects() | {table.__name__: table for table in TABLES}).items():
        yield name, own_docstring(value), value
        for member in members(name, value) if inspect.isclass(value) else ():
            found = getattr(value, member, None)
            if inspect.isroutine(found) or isinstance(found, property):
                yield f"{name}.{member}", found.__doc__, found
            elif not (dataclasses.is_dataclass(value) and issubclass(value, Stage)):
                yield f"{name}.{member}", field_docstrings(value).get(member), None


def test_every_public_name_is_documented():
    faults = [f"{name} is not in the reference" for name in missing_from_the_reference()]
    for name, docstring, value in docstrings():
        if not docstring:
            faults.append(f"{name} has no docstring")
        elif arguments := entries(docstring, "param"):
            unknown = arguments.keys() - inspect.signature(value).parameters.keys()
            faults += [f"{name} has no parameter {argument}" for argument in unknown]
    assert faults == []


def missing_from_the_reference():
    return [name for name in public_objects() if not surface.is_generated(name)]


def test_the_examples_run(tmp_path):
    """Each has names of its own, and they share one model."""
    examples = [
        (name, textwrap.dedent(code))
        for name, docstring, _ in docstrings()
        for code in re.findall(r"(?s)```python\n(.*?)```", docstring or "")
    ]
    assert len(examples) > 15
    script = """
        import json, sys
        import pyllama as pl

        sys.stderr = sys.stdout  # a first download may print
        with pl.LLM(sys.argv[1], n_ctx=256) as llm:
            for name, code in json.load(sys.stdin):
                exec(compile(code, name, "exec"), {"pl": pl, "llm": llm, "model": llm.model})
    """
    run_python(script, SMOLLM, input=json.dumps(examples), cwd=tmp_path, timeout=280)
