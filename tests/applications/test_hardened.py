"""SELinux, systemd's MemoryDenyWriteExecute and signed macOS programs forbid making code at run time."""

import sys

import pytest
from support import run_python
from tiny_models import KINDS, tiny_model


@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux for the restriction")
def test_it_needs_no_writable_code():
    script = """
        import ctypes, sys
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, [REFUSE_EXEC_GAIN, 0, 0, 0])):
            print("unrestricted")
            sys.exit()
        import pyllama as pl
        fractions = []
        with pl.LLM(sys.argv[1], n_ctx=64, threads=1, progress=fractions.append) as llm:
            print(fractions[-1], len(llm.complete([5, 6], max_tokens=3, ignore_eos=True).tokens))
    """
    if (output := run_python(script, tiny_model(KINDS["attention"]))) == "unrestricted\n":
        pytest.skip("the restriction needs Linux 6.3")
    assert output == "1.0 3\n"
