"""Every call releases the GIL, and no C++ exception gets past it."""

import json

import pytest

from . import binding
from .toolchain import PREFIX, SHARED, build, elf_only, run_python

# Takes the place of the whole engine, so that every function can be called, and made to throw.
STAND_IN = """
#include <stdexcept>
#include <string>
extern "C" {
int PyGILState_Check();
int armed;
static long call(const char *name) {
    if (!armed) return 1;  // the import asks for a CPU device
    throw std::runtime_error(name + std::string(PyGILState_Check() ? " held" : " released"));
}
%s
}
"""
CALL_EVERYTHING = """
    import ctypes, json, sys
    stand_in = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
    from pyllama.capi import ffi, lib
    from pyllama.errors import EngineError

    armed, errors = ctypes.c_int.in_dll(stand_in, "armed"), {}
    armed.value = 1
    for name in sys.argv[2:]:
        function = getattr(lib, name)
        zeros = [ffi.new(ffi.getctype(ctype, "*"))[0] for ctype in ffi.typeof(function).args]
        try:
            function(*zeros)
        except EngineError as error:
            errors[name] = str(error)
    armed.value = 0
    print(json.dumps(errors))
"""


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """What each function raised when the stand-in threw."""
    folder = tmp_path_factory.mktemp("stand_in")
    functions = [
        f'long {PREFIX}{name}() {{ return call("{name}"); }}' for name in binding.FUNCTIONS
    ]
    library = build(folder / "engine.so", STAND_IN % "\n".join(functions), *SHARED, language="c++")
    return json.loads(run_python(CALL_EVERYTHING, library, *binding.FUNCTIONS, folder=folder))


@elf_only
def test_every_function_raises_what_its_own_symbol_throws(errors):
    assert [name for name in binding.FUNCTIONS if f" {name} " not in errors.get(name, "")] == []


@elf_only
def test_every_function_releases_the_gil(errors):
    assert [name for name in binding.FUNCTIONS if not errors[name].endswith(" released")] == []


def test_the_real_engine_throws_and_works_afterwards(tmp_path):
    script = """
        from pyllama.capi import ffi, lib
        from pyllama.errors import EngineError

        role, text = ffi.new("char[]", b"user"), ffi.new("char[]", b"Hello")
        chat, output = ffi.new("llama_chat_message *", (role, text)), ffi.new("char[100]")
        too_many_for_a_vector = int(ffi.cast("size_t", -1))
        for count in (too_many_for_a_vector, 1):
            try:
                lib.llama_chat_apply_template(b"chatml", chat, count, False, output, len(output))
                print(ffi.string(output))
            except EngineError as error:
                print(error)
    """
    failure, success = run_python(script, folder=tmp_path).splitlines()

    assert failure.startswith("the engine threw: vector")
    assert "Hello" in success


def test_something_thrown_that_is_no_std_exception(tmp_path):
    source = 'extern "C" void reset(void *) { throw 7; }'
    script = """
        import ctypes, sys
        from pyllama.capi import ffi, lib
        from pyllama.errors import EngineError

        reset = ctypes.cast(ctypes.CDLL(sys.argv[1]).reset, ctypes.c_void_p).value
        interface = ffi.new("struct llama_sampler_i *", {"reset": ffi.cast("void *", reset)})
        try:
            lib.llama_sampler_reset(lib.llama_sampler_init(interface, ffi.NULL))
        except EngineError as error:
            print(error)
    """
    library = build(tmp_path / "thrower.so", source, *SHARED, language="c++")

    assert "unknown exception" in run_python(script, library, folder=tmp_path)
