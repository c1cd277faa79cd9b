"""C calls a Python function of every callback type: the arguments arrive and the result returns."""

import ctypes
import itertools

import pytest

from pyllama.capi import ffi

from . import binding
from .toolchain import INCLUDES, SHARED, WITH_HEADERS, build


def callback_types():
    """Each callback's name, its type as the headers give it, and its type in the binding."""
    for name, ctype in binding.TYPEDEFS.items():
        yield name, name, ctype
    for struct in binding.STRUCTS:
        for name, field in struct.fields:
            in_c = f"__typeof__((({struct.cname} *)0)->{name})"
            yield f"{struct.cname.removeprefix('struct ')}__{name}", in_c, field.type


CALLBACKS = {
    name: (in_c, ctype) for name, in_c, ctype in callback_types() if ctype.kind == "function"
}


def sample(ctype, counter):
    """A value unlike its neighbours, that a type of another sign or width would alter."""
    if ctype.kind == "void":
        return None
    if ctype.kind == "struct":
        return [sample(field.type, counter) for _, field in ctype.fields]
    if ctype.kind == "array":
        return [sample(ctype.item, counter) for _ in range(ctype.length)]
    serial, top_bit = next(counter), 1 << (8 * ffi.sizeof(ctype) - 1)
    if ctype.kind in ("pointer", "function"):
        return ffi.cast(ctype, top_bit + 16 * serial)  # never followed
    if ctype.kind == "enum":
        return max(ctype.elements)
    numbers = {"bool": serial % 2 == 1, "float": serial + 0.5}
    numbers |= {"int": serial - top_bit, "uint": serial + top_bit}
    return numbers[binding.number_kind(ctype)]


def samples(function):
    """The arguments that C passes, and the result that it expects."""
    counter = itertools.count(1)
    result = sample(function.result, counter)
    return tuple(sample(argument, counter) for argument in function.args), result


def literal(value):
    if isinstance(value, ffi.CData):
        return f"(void *){int(ffi.cast('uintptr_t', value))}ull"
    if isinstance(value, float):
        return repr(value)
    return f"{value:d}{'ll' if value < 0 else 'ull'}"


def flatten(value):
    return (
        [leaf for item in value for leaf in flatten(item)] if isinstance(value, list) else [value]
    )


def caller(name, in_c, function):
    """A C function that makes the call, and says whether it got the expected result."""
    arguments, result = samples(function)
    call = f"callback({', '.join(map(literal, arguments))})"
    if result is None:
        return f"int call_{name}({in_c} callback) {{ {call}; return 1; }}\n"
    expected = zip(binding.scalars(function.result), flatten(result), strict=True)
    checks = " && ".join(f"result{path} == {literal(value)}" for (path, _), value in expected)
    body = f"__typeof__({call}) result = {call}; return {checks};"
    return f"int call_{name}({in_c} callback) {{ {body} }}\n"


@pytest.fixture(scope="module")
def call_from_c(tmp_path_factory):
    source = INCLUDES + "".join(caller(name, *types) for name, types in CALLBACKS.items())
    output = tmp_path_factory.mktemp("callers") / "callers.so"
    library = ctypes.CDLL(str(build(output, source, *SHARED, *WITH_HEADERS)))

    def call(name, result):
        calls = []

        @ffi.callback(CALLBACKS[name][1])
        def callback(*arguments):
            calls.append(arguments)
            return result

        address = ctypes.c_void_p(int(ffi.cast("uintptr_t", callback)))
        return bool(library[f"call_{name}"](address)), calls

    return call


@pytest.mark.parametrize("name", CALLBACKS)
def test_c_calls_python(name, call_from_c):
    arguments, result = samples(CALLBACKS[name][1])

    assert call_from_c(name, result) == (True, [arguments])


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("llama_progress_callback", False),
        ("llama_sampler_i__clone", ffi.NULL),
        ("ggml_opt_get_optimizer_params", {"sgd": {"wd": 1.0}}),
    ],
)
def test_c_notices_a_wrong_result(name, wrong, call_from_c):
    matched, calls = call_from_c(name, wrong)

    assert (matched, len(calls)) == (False, 1)
