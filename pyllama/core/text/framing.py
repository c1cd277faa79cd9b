"""The tokens that a vocabulary puts around a text, and between the two of a pair."""

from typing import NamedTuple

from pyllama.capi import lib
from pyllama.core.text.vocab import Vocab, model_of


class Enclosure(NamedTuple):
    opening: list[int]
    separator: list[int]
    closing: list[int]
    has_types: bool
    """Whether the second text of a pair is marked with token type 1, as BERT's is."""


def enclosure_of(vocab: Vocab) -> Enclosure:
    added = vocab.encode("")
    with model_of(vocab).lock:
        pointer = vocab.handle
        word_piece = lib.llama_vocab_type(pointer) == lib.LLAMA_VOCAB_TYPE_WPM
        sep = lib.llama_vocab_sep(pointer) if lib.llama_vocab_get_add_sep(pointer) else -1
    leading = int(word_piece or vocab.adds_bos)
    opening, closing = added[:leading], added[leading:]
    # RoBERTa closes the first text and then adds a separator. BERT's closing is its separator.
    extra = [sep] if 0 <= sep < len(vocab) and not word_piece else []
    return Enclosure(opening, closing + extra, closing, has_types=word_piece)
