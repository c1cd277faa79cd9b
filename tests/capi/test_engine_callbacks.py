"""The engine itself calls the callbacks that need no model."""

import logging

from pyllama.capi import ffi, lib

from . import samples
from .toolchain import run_python


def sampler_interface(**functions):
    """A `llama_sampler_i *`, and the callbacks that must outlive it."""
    fields = dict(ffi.typeof("struct llama_sampler_i").fields)
    callbacks = {name: ffi.callback(fields[name].type, call) for name, call in functions.items()}
    return ffi.new("struct llama_sampler_i *", callbacks), callbacks


def test_the_life_of_a_python_sampler():
    calls, name, state = [], ffi.new("char[]", b"mine"), ffi.new("int[2]")
    interface, _callbacks = sampler_interface(
        name=lambda _: name,
        accept=lambda sampler, token: calls.append(("accept", sampler.ctx, token)),
        reset=lambda sampler: calls.append(("reset", sampler.ctx)),
        clone=lambda sampler: lib.llama_sampler_init(sampler.iface, state + 1),
        copy_state=lambda source, target: calls.append(("copy", source.ctx, target.ctx)),
        free=lambda sampler: calls.append(("free", sampler.ctx)),
    )

    sampler = lib.llama_sampler_init(interface, state)
    assert ffi.string(lib.llama_sampler_name(sampler)) == b"mine"
    lib.llama_sampler_accept(sampler, 42)
    clone = lib.llama_sampler_clone(sampler)
    lib.llama_sampler_copy(sampler, clone)
    lib.llama_sampler_reset(clone)
    lib.llama_sampler_free(clone)
    lib.llama_sampler_free(sampler)

    assert calls == [
        ("accept", state, 42),
        ("copy", state, state + 1),
        ("reset", state + 1),
        ("free", state + 1),
        ("free", state),
    ]


def test_a_python_sampler_steers_the_next_in_its_chain():
    def negate(_sampler, array):
        for candidate in array.data[0 : array.size]:
            candidate.logit *= -1

    interface, _callbacks = sampler_interface(apply=negate)
    array, _data = samples.candidates(3.0, -1.0, 2.0)
    params = lib.llama_sampler_chain_default_params()

    with ffi.gc(lib.llama_sampler_chain_init(params), lib.llama_sampler_free) as chain:
        lib.llama_sampler_chain_add(chain, lib.llama_sampler_init(interface, ffi.NULL))
        lib.llama_sampler_chain_add(chain, lib.llama_sampler_init_greedy())
        lib.llama_sampler_apply(chain, array)

    assert array.data[array.selected].id == 1


def test_gguf_is_read_through_a_callback():
    file = samples.gguf_file()
    handle = ffi.new_handle(file)

    @ffi.callback("gguf_reader_callback_t")
    def read(user_data, output, offset, size):
        piece = ffi.from_handle(user_data)[offset : offset + size]
        ffi.memmove(output, piece, len(piece))
        return len(piece)

    metadata = lib.gguf_init_from_callback(read, handle, 5, len(file), {"no_alloc": True})

    assert metadata
    assert ffi.string(lib.gguf_get_tensor_name(metadata, 0)) == b"w"
    lib.gguf_free(metadata)


def test_the_log_goes_to_a_logger_and_is_not_printed(caplog, capfd):
    with caplog.at_level(logging.ERROR, "pyllama.engine"):
        assert not lib.llama_model_load_from_file(b"absent.gguf", lib.llama_model_default_params())

    about_the_file = [record for record in caplog.records if "absent.gguf" in record.message]
    assert {(record.name, record.levelname) for record in about_the_file} == {
        ("pyllama.engine", "ERROR")
    }
    assert "pyllama_" not in "".join(caplog.messages)
    assert capfd.readouterr() == ("", "")


def test_the_log_goes_to_a_callback_of_ones_own(tmp_path):
    # In a child, since the log's destination belongs to the whole process.
    script = """
        from pyllama.capi import ffi, lib

        @ffi.callback("ggml_log_callback")
        def show(level, text, user_data):
            if level == lib.GGML_LOG_LEVEL_ERROR and b"absent.gguf" in ffi.string(text):
                print(ffi.from_handle(user_data))

        handle = ffi.new_handle("heard")
        lib.llama_log_set(show, handle)
        lib.llama_model_load_from_file(b"absent.gguf", lib.llama_model_default_params())
        lib.llama_log_set(ffi.NULL, ffi.NULL)
    """
    assert set(run_python(script, folder=tmp_path).split()) == {"heard"}
