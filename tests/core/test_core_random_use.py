from support import run_python


def test_random_use_agrees_with_a_plain_model_and_fresh_contexts(kind):
    script = "import sys, core.random_use; print(core.random_use.run(sys.argv[1], examples=20))"
    assert int(run_python(script, kind)) > 50
