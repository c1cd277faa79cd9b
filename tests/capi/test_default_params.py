"""Structs that the engine returns by value hold, field by field, what a C program gets."""

import json
import re

import pytest

from pyllama.capi import ffi, lib

from . import binding
from .toolchain import INCLUDES, WITH_ENGINE, build, run_program

ALL_DEFAULTS = {
    name: function
    for name, function in binding.FUNCTIONS.items()
    if re.search(r"_default(_params)?$", name) and function.result.kind == "struct"
}
DEFAULTS = {
    name: function
    for name, function in ALL_DEFAULTS.items()
    if all(argument.kind == "primitive" for argument in function.args)
}
ARGUMENT = 3

# The C compiler, not the binding, chooses how each field is read. Each value is a line of JSON.
SHOW = r"""
static void whole(long long value) { printf("%lld\n", value); }
static void natural(unsigned long long value) { printf("%llu\n", value); }
static void real(double value) { printf("%.17e\n", value); }
static void text(const char *value) { printf(value ? "\"%s\"\n" : "null\n", value); }
static void pointer(const void *value) { puts(value ? "\"a pointer\"" : "null"); }
#define SHOW(value) _Generic((value), \
    signed char: whole, short: whole, int: whole, long: whole, long long: whole, \
    bool: natural, unsigned char: natural, unsigned short: natural, unsigned: natural, \
    unsigned long: natural, unsigned long long: natural, float: real, double: real, \
    const char *: text, char *: text, default: pointer)(value)
"""


def showing(name, function):
    arguments = ", ".join(str(ARGUMENT) for _ in function.args)
    call = f"{name}({arguments})"
    fields = "".join(f"SHOW(result{path});\n" for path, _ in binding.scalars(function.result))
    return f'if (!strcmp(argv[1], "{name}")) {{ __typeof__({call}) result = {call};\n{fields}}}\n'


def as_shown(value):
    if not isinstance(value, ffi.CData):
        return value
    if not value:
        return None
    return ffi.string(value).decode() if ffi.typeof(value) is ffi.typeof("char *") else "a pointer"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    body = "".join(showing(name, function) for name, function in DEFAULTS.items())
    source = f"#include <string.h>\n{INCLUDES}{SHOW}int main(int argc, char **argv) {{\n{body}}}"
    return build(tmp_path_factory.mktemp("defaults") / "defaults", source, *WITH_ENGINE)


@pytest.mark.parametrize("name", DEFAULTS)
def test_defaults_equal_a_c_programs(name, program):
    function = DEFAULTS[name]
    paths = [path for path, _ in binding.scalars(function.result)]
    result = getattr(lib, name)(*[ARGUMENT] * len(function.args))

    in_python = map(as_shown, binding.scalar_values(result, function.result))
    in_c = map(json.loads, run_program(program, name).splitlines())

    assert dict(zip(paths, in_python, strict=True)) == dict(zip(paths, in_c, strict=True))


def test_only_defaults_that_need_a_loaded_projector_are_left_out():
    assert ALL_DEFAULTS.keys() - DEFAULTS.keys() == {"mtmd_gen_inp_default"}
    assert {"llama_context_default_params", "mtmd_context_params_default"} <= DEFAULTS.keys()
