from collections import Counter

import pytest
import soak
from soak import REQUIRED, Sample, faults, omissions
from support import TESTS, run_python
from tiny_models import KINDS, tiny_model


def test_a_moment_of_the_soak():
    script = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    script = f"import sys; sys.path.append({str(TESTS / 'soak')!r}); {script}"
    output = run_python(script, soak.__file__, tiny_model(KINDS["hybrid"]), "--seconds", 1)
    for kind in REQUIRED:
        assert kind in output


def test_requests_leave_nothing_for_the_cycle_collector():
    """What waits for it keeps pages in every thread's heap. Only a child has no other test's garbage."""
    script = """
        import gc, sys
        sys.path.append(sys.argv[1])
        import pyllama as pl
        from traffic import Caller

        caller = Caller(pl.LLM(sys.argv[2], n_ctx=512, threads=1), 0)
        for name in sys.argv[3:]:
            getattr(caller, name)()
            gc.collect()
            getattr(caller, name)()
            print(name, gc.collect())
    """
    acts = ["stream", "fill_a_new_schema", "follow_a_grammar", "fork_save_and_load"]
    output = run_python(script, TESTS / "soak", tiny_model("llama"), *acts)
    assert output.splitlines() == [f"{act} 0" for act in acts]


@pytest.mark.parametrize(
    ("last", "found"),
    [
        (Sample(900, 1009, 4, 3), []),
        (Sample(900, 1011, 4, 3), ["memory grew by 1.10%"]),
        (Sample(900, 1000, 5, 4), ["threads grew from 4 to 5", "descriptors grew from 3 to 4"]),
    ],
)
def test_growth_fails_the_soak(last, found):
    early = [Sample(10 * n, size, 4, 3) for n, size in enumerate([500, 1000, 1000, 1030, 1000])]
    assert faults([*early, last, last, last], warm_up=300) == found


def test_a_passing_peak_of_memory_does_not():
    sizes = [1000] * 10 + [1020, 1020]
    assert faults([Sample(60 * n, size, 4, 3) for n, size in enumerate(sizes)], warm_up=300) == []


def test_what_never_happened_fails_the_soak():
    assert omissions(Counter(REQUIRED)) == []
    assert omissions(Counter(REQUIRED) - Counter(["reloads"])) == ["none was counted of 'reloads'"]
