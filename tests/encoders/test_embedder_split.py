import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EXACT
from tiny_heads import bert, qwen3_reranker, words

import pyllama as pl
from pyllama.encoders.splitting import split

PARTS = ["Tide", "unbelievably", "Zürich", "東京", "🦙", "x" * 40, ".", " ", " ", "\n\n", "   "]


@pytest.fixture(scope="module", params=[bert, qwen3_reranker], ids=["word piece", "byte pairs"])
def splitter(request):
    options = {"pooling": "last", "n_ctx": 64, "document_prompt": "passage: ", **EXACT}
    with pl.Embedder(request.param(), **options) as embedder:
        yield embedder


@settings(max_examples=60)
@given(st.lists(st.sampled_from(PARTS), max_size=80).map("".join), st.integers(9, 40))
def test_slices_fit_and_join_to_the_text(splitter, text, tokens):
    pieces = splitter.split(text, tokens=tokens, prompt="document")
    assert "".join(pieces) == text
    assert all(0 < len(splitter.model.vocab.encode("passage: " + p)) <= tokens for p in pieces)


@settings(max_examples=40)
@given(st.lists(st.sampled_from(PARTS), max_size=80).map("".join), st.integers(0, 8))
def test_offsets_lead_to_each_slice_and_cover_the_text(splitter, text, overlap):
    passages = splitter.split(text, tokens=16, overlap=overlap, offsets=True)
    plain = splitter.split(text, tokens=16, overlap=overlap)
    assert [text[p.start : p.stop] for p in passages] == [p.text for p in passages] == plain
    assert all(type(piece) is str for piece in plain)
    assert all(a.start < b.start <= a.stop < b.stop for a, b in itertools.pairwise(passages))
    assert not text or (passages[0].start, passages[-1].stop) == (0, len(text))


def test_offsets_tell_equal_slices_apart(embedder):
    passages = embedder.split(pl.Raw("a " * 9), tokens=5, offsets=True)
    assert passages == [("a a a ", start, start + 6) for start in (0, 6, 12)]
    assert all(isinstance(passage.text, pl.Raw) for passage in passages)


def test_slices_are_whole_words_and_nearly_full(splitter):
    text = words(500)
    pieces = splitter.split(text)
    assert [word for piece in pieces for word in piece.split()] == text.split()
    assert all(60 <= len(splitter.model.vocab.encode(piece)) <= 64 for piece in pieces[:-1])
    assert len(splitter.embed(pieces)) == len(pieces)


def test_slices_overlap_by_whole_words(embedder):
    numbers = list(map(str, range(100)))  # a token each
    pieces = embedder.split(" ".join(numbers), tokens=22, overlap=5)
    assert [piece.split() for piece in pieces] == [numbers[i : i + 20] for i in range(0, 95, 15)]


def test_text_without_spaces_overlaps_by_characters(embedder):
    text = "".join(chr(0x4E00 + index) for index in range(30))  # a token each
    pieces = embedder.split(text, tokens=12, overlap=3)
    assert pieces == [text[i : i + 10] for i in range(0, 27, 7)]


def test_the_largest_overlap_still_advances(splitter):
    text = " ".join(f"{number}unbelievably" for number in range(30))
    pieces = splitter.split(text, tokens=12, overlap=9)
    assert text.startswith(pieces[0])
    assert text.endswith(pieces[-1])
    assert all(a != b for a, b in itertools.pairwise(pieces))


def test_work_grows_linearly():
    def measured(size):
        lengths = []

        def at_most(limit):
            return lambda piece: lengths.append(len(piece)) or len(piece) <= limit

        list(split(words(size), at_most(300), at_most(50)))
        return sum(lengths)

    assert measured(20_000) < 11 * measured(2_000)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tokens": 513}, "3 to 512"), ({"tokens": 2}, "3 to 512"), ({"overlap": 510}, "0 to 509")],
)
def test_impossible_sizes_are_named(embedder, options, message):
    with pytest.raises(pl.InvalidArgumentError, match=message):
        embedder.split("tide", **options)


def test_a_character_that_cannot_fit_is_named():
    embedder = pl.Embedder(qwen3_reranker(), pooling="last", n_ctx=16, **EXACT)
    with embedder, pytest.raises(pl.InvalidArgumentError, match="𓀀"):
        embedder.split("a𓀀", tokens=1)
