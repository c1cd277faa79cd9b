"""Every signature, size, offset and value in the binding equals the C compiler's."""

import re
import shutil

import pytest

from pyllama.capi import INCLUDE_DIR

from . import binding, reference
from .toolchain import IS_ELF, IS_WINDOWS

pytestmark = pytest.mark.skipif(not (IS_ELF or IS_WINDOWS), reason="cannot read Mach-O objects")

# Each is an edit to one header, and what the comparison must then report.
FAULTS = {
    "reordered field": (
        "llama.h",
        r"(float logit;[^\n]*)(\s*)(float p;[^\n]*)",
        r"\3\2\1",
        [
            "struct llama_token_data: offset of logit is 8 in C and 4 in Python",
            "struct llama_token_data: offset of p is 4 in C and 8 in Python",
        ],
    ),
    "changed enum": (
        "llama.h",
        r"(LLAMA_POOLING_TYPE_MEAN\s*=) 1",
        r"\1 77",
        ["enum llama_pooling_type: LLAMA_POOLING_TYPE_MEAN is 77 in C and 1 in Python"],
    ),
    "dropped function": (
        "llama.h",
        r"LLAMA_API[^;\n]*\bllama_max_devices\(void\);",
        "",
        ["function llama_max_devices is not in the headers"],
    ),
    "added function": (
        "mtmd.h",
        r"MTMD_API[^;\n]*\bmtmd_default_marker",
        r"bool mtmd_novelty(void);\n\g<0>",
        ["function mtmd_novelty is not bound"],
    ),
    "changed parameter": (
        "llama.h",
        r"(llama_sampler_init_top_k\s*\()int32_t",
        r"\1uint32_t",
        [
            "function llama_sampler_init_top_k: type is *(uint32) -> *struct llama_sampler in C "
            "and *(int32) -> *struct llama_sampler in Python"
        ],
    ),
    "field added in padding": (
        "gguf.h",
        r"bool no_alloc;",
        r"\g<0> bool novelty;",
        [
            "struct gguf_init_params: offset of novelty is 1 in C and missing in Python",
            "struct gguf_init_params: type of novelty is bool8 in C and missing in Python",
        ],
    ),
    "added enumerator": (
        "ggml.h",
        r"GGML_STATUS_SUCCESS = 0,",
        r"\g<0> GGML_STATUS_NOVELTY = 9,",
        ["enum ggml_status: GGML_STATUS_NOVELTY is 9 in C and missing in Python"],
    ),
    "changed constant": (
        "gguf.h",
        r'(#define GGUF_MAGIC\s+)"GGUF"',
        r'\1"FUGG"',
        ["constant GGUF_MAGIC: value is FUGG in C and GGUF in Python"],
    ),
    "added constant and struct": (
        "gguf.h",
        r"#define GGUF_VERSION",
        r"#define GGUF_NOVELTY (1 << 3)\nstruct gguf_novelty { int count; };\n\g<0>",
        ["constant GGUF_NOVELTY is not bound", "struct gguf_novelty is not bound"],
    ),
}


def mismatches(headers, scratch):
    in_c = reference.read(headers, scratch)
    enums = [name for name in in_c.declarations if name.startswith("enum ")]
    return in_c.mismatches(binding.declarations(enums))


@pytest.fixture(scope="module")
def reported_on_faulty_headers(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("faulty")
    headers = shutil.copytree(INCLUDE_DIR, scratch / "include")
    for fault, (name, pattern, replacement, _) in FAULTS.items():
        text, edits = re.subn(pattern, replacement, (headers / name).read_text("utf-8"))
        assert edits == 1, f"{name} has no one place for the {fault}"
        (headers / name).write_text(text, "utf-8")
    return mismatches(headers, scratch)


def test_the_binding_matches_its_headers(tmp_path):
    assert mismatches(INCLUDE_DIR, tmp_path) == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_headers_is_reported(fault, reported_on_faulty_headers):
    assert set(FAULTS[fault][-1]) <= set(reported_on_faulty_headers)


def test_nothing_but_the_faults_is_reported(reported_on_faulty_headers):
    expected = {message for *_, messages in FAULTS.values() for message in messages}
    assert set(reported_on_faulty_headers) - expected == set()
