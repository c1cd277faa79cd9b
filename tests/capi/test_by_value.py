"""The engine reads the fields of structs that Python passes by value, small and large."""

import time

import pytest

from pyllama.capi import ffi, lib

from . import samples


@pytest.mark.parametrize("no_perf", [False, True])
def test_a_struct_of_one_byte(no_perf):
    pause = ffi.callback(
        "void(struct llama_sampler *, llama_token_data_array *)", lambda *_: time.sleep(0.002)
    )
    interface = ffi.new("struct llama_sampler_i *", {"apply": pause})
    array, _data = samples.candidates(0.0)

    with ffi.gc(
        lib.llama_sampler_chain_init({"no_perf": no_perf}), lib.llama_sampler_free
    ) as chain:
        lib.llama_sampler_chain_add(chain, lib.llama_sampler_init(interface, ffi.NULL))
        lib.llama_sampler_apply(chain, array)
        lib.llama_sampler_accept(chain, 0)
        timings = lib.llama_perf_sampler(chain)  # a double and an integer, returned by value

    assert (timings.t_sample_ms > 1, timings.n_sample) == (not no_perf, 1)


@pytest.mark.parametrize("no_alloc", [False, True])
def test_a_struct_that_fits_in_registers(no_alloc):
    # With the weights cut off, only a reader that was told to leave them alone succeeds.
    file = samples.gguf_file()[: samples.WEIGHTS_OFFSET]
    tensors = ffi.new("struct ggml_context **")

    metadata = lib.gguf_init_from_buffer(file, len(file), {"no_alloc": no_alloc, "ctx": tensors})

    assert (bool(metadata), bool(tensors[0])) == (no_alloc, no_alloc)
    lib.gguf_free(metadata)
    lib.ggml_free(tensors[0])


@pytest.mark.parametrize("no_alloc", [False, True])
def test_a_struct_passed_in_memory(no_alloc):
    arena = ffi.new("char[]", 8192)
    start = -int(ffi.cast("uintptr_t", arena)) % 64
    params = {"mem_size": 4096, "mem_buffer": arena + start, "no_alloc": no_alloc}

    with ffi.gc(lib.ggml_init(params), lib.ggml_free) as context:
        tensor = lib.ggml_new_tensor(context, lib.GGML_TYPE_F32, 1, [4])

        assert start <= ffi.cast("char *", tensor) - arena < start + 4096
        assert bool(tensor.data) == (not no_alloc)


def test_the_last_field_of_a_nested_struct():
    seen = []

    @ffi.callback(
        "void *(void *, char *, unsigned char *, size_t, struct mtmd_helper_video_stream_info *)"
    )
    def open_video(user_data, _path, data, size, info):
        seen.append(ffi.buffer(data, size)[:])
        info[0] = {"width": 64, "height": 48, "fps": 2.0, "n_frames": 5, "duration": 2.5}
        return user_data

    read_frame = ffi.callback("bool(void *, unsigned char *, uint32_t, uint32_t)", lambda *_: False)
    close = ffi.callback("void(void *)", seen.append)
    state = ffi.new("int *")
    decoder = ffi.new(
        "struct mtmd_helper_video_decoder *",
        {"open": open_video, "read_frame": read_frame, "close": close, "user_data": state},
    )
    options = lib.mtmd_helper_init_opt_default()
    options.video_params.decoder = decoder
    meta = ffi.new("struct mtmd_helper_media_meta *")

    assert lib.mtmd_helper_get_media_meta(b"a made-up container", 19, options, meta) == 0

    assert seen == [b"a made-up container", state]
    assert (meta.width, meta.height, meta.n_frames, meta.duration) == (64, 48, 5, 2.5)


def test_the_fields_that_a_dict_leaves_out_are_zero():
    file, tensors = samples.gguf_file(), ffi.new("struct ggml_context **")
    buffer, read = ffi.from_buffer(file), lib.gguf_init_from_buffer

    # Nothing runs between the two calls, so the second finds the first one's struct on the stack.
    first = read(buffer, len(file), {"no_alloc": True, "ctx": tensors})
    made = tensors[0]
    second = read(buffer, len(file), {"no_alloc": True})

    assert tensors[0] == made != ffi.NULL
    lib.ggml_free(made)
    lib.gguf_free(first)
    lib.gguf_free(second)
