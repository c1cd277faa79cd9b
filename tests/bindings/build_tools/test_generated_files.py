"""The committed manifest and stubs follow from the pinned headers, and describe `lib`."""

import ast
import keyword
import re
import subprocess

import pytest

from bindings import abi, compiler, generate, headers, vendor
from pyllama.capi import ffi, lib


def is_function(name):
    return type(getattr(lib, name)).__name__ == "builtin_function_or_method"


def has_body(struct):
    try:
        return ffi.sizeof(struct) > 0
    except ffi.error:
        return False


def field_names(struct):
    """Those that can be written as attributes, which `async` cannot."""
    return [name for name, _ in ffi.typeof(struct).fields if not keyword.iskeyword(name)]


@pytest.fixture(scope="module")
def classes():
    module = ast.parse(generate.STUBS.read_text(encoding="utf-8"))
    return {node.name: node.body for node in module.body if isinstance(node, ast.ClassDef)}


@pytest.fixture(scope="module")
def methods(classes):
    return {node.name: node for node in classes["Lib"] if isinstance(node, ast.FunctionDef)}


def attributes(body):
    return [node.target.id for node in body if isinstance(node, ast.AnnAssign)]


def test_the_committed_files_are_fresh():
    generated = generate.committed_files(vendor.UPSTREAM)

    assert generated.keys() == {abi.MANIFEST, generate.STUBS}
    stale = [path.name for path, text in generated.items() if path.read_text("utf-8") != text]
    assert not stale, "run `python build.py generate`"


def test_the_stubs_name_every_constant(classes):
    assert set(attributes(classes["Lib"])) == {name for name in dir(lib) if not is_function(name)}


def test_the_stubs_give_every_function_its_number_of_arguments(methods):
    in_stubs = {name: len(node.args.posonlyargs) - 1 for name, node in methods.items()}

    functions = filter(is_function, dir(lib))
    assert in_stubs == {name: len(ffi.typeof(getattr(lib, name)).args) for name in functions}


def test_the_stubs_name_every_field(classes):
    in_stubs = {name: attributes(body) for name, body in classes.items() if name != "Lib"}

    structs = filter(has_body, (f"struct {name}" for name in ffi.list_types()[1]))
    assert in_stubs == {struct.replace(" ", "_"): field_names(struct) for struct in structs}


def test_the_stubs_deprecate_what_the_compiler_warns_of(methods, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    uses = "".join(f"void *use_{name} = (void *){name};\n" for name in methods)
    flags = ["-fsyntax-only", *headers.include_flags(vendor.UPSTREAM), "-x", "c", "-"]
    command = [*compiler.c_compiler(), *flags]
    result = subprocess.run(command, input=headers.INCLUDES + uses, capture_output=True, text=True)
    warned = dict(re.findall(r"'(\w+)' is deprecated: (.*) \[-W", result.stderr))

    marked = {
        name: decorator.args[0].value
        for name, node in methods.items()
        for decorator in node.decorator_list
        if decorator.func.id == "deprecated"
    }
    assert "llama_decode" in warned
    assert marked == warned
