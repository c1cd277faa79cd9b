"""`build.py abi --diff` lists what another tree changes, and fails only on a break."""

import re

import pytest

from bindings import abi

MAX_DEVICES = r"LLAMA_API[^;\n]*\bllama_max_devices\(void\)"


def edit(tree, pattern, replacement):
    header = tree / "include" / "llama.h"
    text, edits = re.subn(pattern, replacement, header.read_text("utf-8"))
    assert edits == 1, pattern
    header.write_text(text, "utf-8")


def test_additions_and_deprecations_are_listed_and_pass(build_py, header_tree):
    edit(header_tree, MAX_DEVICES, r'int llama_novelty(float x);\nDEPRECATED(\g<0>, "count them")')
    edit(header_tree, r"LLAMA_POOLING_TYPE_MEAN\s*= 1,", r"\g<0> LLAMA_POOLING_TYPE_NOVEL = 77,")
    edit(header_tree, r"(llama_sampler_init_top_k\s*\(int32_t) k", r"\1 renamed")

    result = build_py("abi", "--diff", header_tree)

    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "added    deprecated llama_max_devices: count them",
        "added    enum llama_pooling_type.LLAMA_POOLING_TYPE_NOVEL: 77",
        "added    function llama_novelty: int (float)",
        "3 differences, and none breaks the ABI.",
    ]


def test_removals_and_changes_are_listed_and_fail(build_py, header_tree):
    edit(header_tree, MAX_DEVICES, "int llama_novelty(void)")
    edit(header_tree, r"(LLAMA_POOLING_TYPE_MEAN\s*=) 1", r"\1 77")
    edit(header_tree, r"(float logit;[^\n]*)(\s*)(float p;[^\n]*)", r"\3\2\1")
    edit(header_tree, r"(llama_sampler_init_top_k\s*\()int32_t", r"\1int64_t")

    result = build_py("abi", "--diff", header_tree)

    assert (result.returncode, result.stderr) == (1, "error: 5 of 6 differences break the ABI.\n")
    assert result.stdout.splitlines() == [
        "changed  enum llama_pooling_type.LLAMA_POOLING_TYPE_MEAN: 1 -> 77",
        "removed  function llama_max_devices: size_t (void)",
        "added    function llama_novelty: int (void)",
        "changed  function llama_sampler_init_top_k: "
        "struct llama_sampler *(int32_t) -> struct llama_sampler *(int64_t)",
        "changed  struct llama_token_data.logit: "
        "float, offset 4, size 4 -> float, offset 8, size 4",
        "changed  struct llama_token_data.p: float, offset 8, size 4 -> float, offset 4, size 4",
    ]


def test_a_folder_that_is_no_source_tree(build_py, tmp_path):
    result = build_py("abi", "--diff", tmp_path)

    assert result.returncode == 1
    assert result.stderr.startswith(f"error: {tmp_path} is not a llama.cpp tree")


@pytest.mark.parametrize("new", [{}, {"deprecated llama_decode": "another hint"}])
def test_lifting_or_rewording_a_deprecation_is_no_break(new):
    [difference] = abi.compare({"deprecated llama_decode": "a hint"}, new)

    assert not difference.breaks
