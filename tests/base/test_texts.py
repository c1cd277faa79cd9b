from hypothesis import given
from hypothesis import strategies as st

from pyllama._base.texts import past_shared_start


@given(st.text("ab", max_size=6), st.text("ab", max_size=6))
def test_only_the_shared_start_is_dropped(text, other):
    shared = max(n for n in range(len(text) + 1) if other.startswith(text[:n]))
    assert past_shared_start(text, other) == text[shared:]
