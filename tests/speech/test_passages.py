import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.speech.passages import PASSAGE_BYTES, passages

PARTS = ["word ", "x" * 90, "语" * 40, ". ", "。", ", ", "\n\n", " " * 300, "-" * 200, "🙂", "3.5"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PARTS), max_size=30).map("".join))
def test_every_letter_is_said_once_and_in_order(text):
    found = list(passages(text))
    assert [*filter(str.isalnum, "".join(found))] == [*filter(str.isalnum, text)]
    assert all(0 < len(each.encode()) <= PASSAGE_BYTES and each == each.strip() for each in found)
    assert list(passages("\ufeff" + text.replace("\n", "\r\n"))) == found


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ('One. He said "two."', " Then, Dr. J. Smith and Mrs. Lee paid 3.5 " + "and more " * 22),
        ("A heading", "\n\n" + "and a line\nthat wraps " * 11),
        ("语" * 50 + "。", "言" * 50),
        ("so " * 50 + "on,", " and" * 50),
    ],
)
def test_a_cut_is_at_the_best_break(first, second):
    assert list(passages(first + second)) == [first, second.strip()]
