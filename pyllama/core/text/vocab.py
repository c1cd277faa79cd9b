"""A model's vocabulary: text to token ids and back."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property, partial
from typing import Any

from pyllama._base import checks
from pyllama._base.reprs import counted, described
from pyllama.capi import _native, ffi, lib
from pyllama.core.native import engine
from pyllama.core.native.engine import Pointer
from pyllama.core.native.handle import Handle
from pyllama.core.text import composing, cutting
from pyllama.core.text.wordpiece import WordPiece
from pyllama.errors import EngineError, InvalidArgumentError, UnsupportedError

MAX_TEXT_BYTES = 2**26

_BERTS_UNKNOWN = 100  # which the engine assumes
_PIECES_KEPT = 2048  # or memory would creep up for hours, as rare tokens come


class Vocab:
    """A model's tokens. It lives as long as its model, and any number of threads may use it at once.

    Example:
        ```python
        tokens = model.vocab.encode("Hello, world", add_special=False)
        assert model.vocab.decode(tokens) == "Hello, world"
        ```
    """

    bos: int | None
    """The token that begins a text, if there is one."""
    eos: int | None
    """The token that ends one."""
    adds_bos: bool
    """Whether a prompt starts with `bos`."""

    def __init__(self, model: Handle, metadata: Mapping[str, Any]) -> None:
        self._model = model
        self._metadata = metadata
        vocab = lib.llama_model_get_vocab(model.pointer)
        self._pointer = vocab
        self._type = lib.llama_vocab_type(vocab)
        self._size = lib.llama_vocab_n_tokens(vocab)
        self._composes = self._type == lib.LLAMA_VOCAB_TYPE_BPE and composing.is_wanted(metadata)
        self._pieces: dict[int, bytes] = {}
        self.bos = self._token_or_none(lib.llama_vocab_bos(vocab))
        self.eos = self._token_or_none(lib.llama_vocab_eos(vocab))
        self.adds_bos = lib.llama_vocab_get_add_bos(vocab) and self.bos is not None
        self._missing_special = self._find_missing_special()

    def __repr__(self) -> str:
        return described(
            self, f"of {counted(self._size, 'token')}", f"bos={self.bos}", f"eos={self.eos}"
        )

    def __len__(self) -> int:
        return self._size

    @property
    def handle(self) -> Pointer:
        """The C pointer, for `pyllama.capi`. It is valid until the model is closed."""
        _ = self._model.pointer
        return self._pointer

    def encode(
        self, text: str, *, add_special: bool = True, parse_special: bool = False
    ) -> list[int]:
        """Give a text's token ids.

        Args:
            text: Up to 64 MiB of it.
            add_special: Add BOS and the like.
            parse_special: Read the spellings of control tokens as those tokens.

        Raises:
            InvalidArgumentError: The text is too long, or the vocabulary cannot spell it.
        """
        size = len(checks.utf8("text", text))
        add_special = checks.boolean("add_special", add_special)
        parse_special = checks.boolean("parse_special", parse_special)
        if size > MAX_TEXT_BYTES:
            raise InvalidArgumentError(
                f"the text has {size:,} bytes, and the limit is {MAX_TEXT_BYTES:,}"
            )
        if add_special and (name := self._missing_special):
            raise UnsupportedError(
                f"this vocabulary adds a {name} token but names none: pass add_special=False"
            )
        is_word_piece = self._type == lib.LLAMA_VOCAB_TYPE_WPM
        if self._composes:
            text = composing.composed(text, self._special_ids(parse_special))
        if is_word_piece:
            tokens = list(self._word_piece.encode(text, self._special_ids(parse_special)))
        elif len(text) > 2 * cutting.BLOCK and self._type != lib.LLAMA_VOCAB_TYPE_TEST:
            tokens = self._tokenize_in_pieces(text, parse_special)
        else:
            return self._tokenize(text, add_special, parse_special)
        added = self._tokenize("", add_special, False)
        leading = int(self.adds_bos or is_word_piece)
        return added[:leading] + tokens + added[leading:]

    def decode(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """Give their text, with control tokens if `special`. Bytes that are not UTF-8 become U+FFFD."""
        ids = checks.token_ids("tokens", tokens, self._size)
        special = checks.boolean("special", special)
        with self._model.lock:
            vocab = text_pointer(self)
            if self._type == lib.LLAMA_VOCAB_TYPE_BPE:  # the engine would "tidy" `a , b` to `a, b`
                data = b"".join(self.piece(token, special=special) for token in ids)
                return data.decode(errors="replace")
            # Dropping BOS would otherwise keep the space that encoding put before the text.
            if not special and ids[:1] == [self.bos]:
                del ids[0]
            buffer, count = _fill(
                "char[]",
                8 * len(ids),
                lambda out, room: lib.llama_detokenize(
                    vocab, ids, len(ids), out, room, False, special
                ),
            )
        return ffi.buffer(buffer, count)[:].decode(errors="replace")

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """One token's bytes, which may be part of a character."""
        token = checks.integer("token", token, 0, self._size - 1)
        key = ~token if checks.boolean("special", special) else token
        if (piece := self._pieces.get(key)) is None or self._model.closed:
            with self._model.lock:
                vocab = text_pointer(self)
                buffer, count = _fill(
                    "char[]",
                    64,
                    lambda out, room: lib.llama_token_to_piece(vocab, token, out, room, 0, key < 0),
                )
            if len(self._pieces) >= _PIECES_KEPT:
                self._pieces.clear()
            piece = self._pieces[key] = ffi.buffer(buffer, count)[:]
        return piece

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end generation."""
        return frozenset(self._scan(_native.end_tokens))

    @cached_property
    def control_tokens(self) -> frozenset[int]:
        """The tokens that only `parse_special` produces."""
        attributes = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN
        return frozenset(self._scan(_native.tokens_with, attributes))

    @cached_property
    def user_defined_tokens(self) -> frozenset[int]:
        """Added tokens, which their spelling always produces."""
        added = self._scan(_native.tokens_with, lib.LLAMA_TOKEN_ATTR_USER_DEFINED)
        return frozenset(added) - self.control_tokens  # the engine can mark a token as both

    @cached_property
    def suppressed_tokens(self) -> frozenset[int]:
        """The tokens that the file says never to generate."""
        count: Pointer = ffi.new("int32_t *")
        with self._model.lock:
            tokens = lib.llama_vocab_get_suppress_tokens(self.handle, count)
            return frozenset(tokens[i] for i in range(count[0]) if 0 <= tokens[i] < self._size)

    def pieces(self) -> list[bytes]:
        """The bytes of every token, in order."""
        return list(self._scan(_native.pieces))

    @cached_property
    def digest(self) -> str:
        """Equal for vocabularies that have the same tokens."""
        texts = self._scan(_native.token_texts) or str(self._size).encode()
        return hashlib.sha256(texts).hexdigest()

    @property
    def has_text(self) -> bool:
        """False for a model that has no tokenizer, and takes only token ids."""
        return self._type != lib.LLAMA_VOCAB_TYPE_NONE

    @cached_property
    def _byte_tokens(self) -> frozenset[int]:
        return frozenset(self._scan(_native.tokens_with, lib.LLAMA_TOKEN_ATTR_BYTE))

    @cached_property
    def _word_piece(self) -> WordPiece:
        texts = self._scan(_native.token_texts).decode(errors="replace").split("\0")[:-1]
        unknown = self._metadata.get("tokenizer.ggml.unknown_token_id", _BERTS_UNKNOWN)
        if type(unknown) is not int or self._token_or_none(unknown) is None:
            raise UnsupportedError("this WordPiece vocabulary has no token for unknown words")
        return WordPiece(texts, unknown, self._metadata)

    def _special_ids(self, parse_special: bool) -> dict[str, int]:
        return self._all_special_ids if parse_special else self._user_defined_ids

    @cached_property
    def _all_special_ids(self) -> dict[str, int]:
        return self._user_defined_ids | self._by_spelling(self.control_tokens)

    @cached_property
    def _user_defined_ids(self) -> dict[str, int]:
        return self._by_spelling(self.user_defined_tokens)

    @cached_property
    def _stripping_tokens(self) -> frozenset[int]:
        return frozenset(self._scan(_native.tokens_with, lib.LLAMA_TOKEN_ATTR_LSTRIP))

    def _by_spelling(self, tokens: frozenset[int]) -> dict[str, int]:
        with self._model.lock:
            return {engine.string(lib.llama_vocab_get_text(self.handle, t)): t for t in tokens}

    def _tokenize_in_pieces(self, text: str, parse_special: bool) -> list[int]:
        ids = self._special_ids(parse_special)
        specials = {spelling: token in self._stripping_tokens for spelling, token in ids.items()}
        cutters: dict[int, cutting.Cutter] = {
            lib.LLAMA_VOCAB_TYPE_BPE: cutting.in_long_run,
            lib.LLAMA_VOCAB_TYPE_SPM: partial(
                cutting.after_bytes, cache(self._is_spelled_in_bytes)
            ),
        }
        return cutting.tokenized(
            text,
            specials,
            cutters.get(self._type),
            lambda piece: self._tokenize(piece, False, parse_special),
            partial(self.piece, special=True),
        )

    def _is_spelled_in_bytes(self, character: str) -> bool:
        return not self._byte_tokens.isdisjoint(self._tokenize(character, False, False)[-1:])

    def _tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        data, flags = text.encode(), (add_special, parse_special)
        with self._model.lock:
            vocab = text_pointer(self)
            try:
                buffer, count = _fill(
                    "llama_token[]",
                    len(data) + 8,
                    lambda out, room: lib.llama_tokenize(vocab, data, len(data), out, room, *flags),
                )
            except EngineError as error:
                raise InvalidArgumentError(
                    f"this vocabulary cannot spell the text: {error}"
                ) from None
        return list(ffi.unpack(buffer, count))  # type: ignore[arg-type]

    def _scan(self, function: Callable[..., Any], *arguments: int) -> Any:
        with self._model.lock:
            return function(engine.address(self.handle), *arguments) if self.has_text else ()

    def _token_or_none(self, token: int) -> int | None:
        return token if 0 <= token < self._size else None

    def _find_missing_special(self) -> str | None:
        """A token that `add_special` would add, but that the file does not name."""
        vocab = self._pointer
        word_piece = self._type == lib.LLAMA_VOCAB_TYPE_WPM
        wanted = {
            "BOS": (word_piece or lib.llama_vocab_get_add_bos(vocab), self.bos),
            "EOS": (not word_piece and lib.llama_vocab_get_add_eos(vocab), self.eos),
            "SEP": (word_piece, self._token_or_none(lib.llama_vocab_sep(vocab))),
        }
        missing = (name for name, (added, token) in wanted.items() if added and token is None)
        return next(missing, None) if self.has_text else None


def model_of(vocab: Vocab) -> Handle:
    """Whose lock is held while the vocabulary's pointer is in use."""
    return vocab._model  # noqa: SLF001


def gap_markers(vocab: Vocab) -> list[int] | None:
    """The tokens before a prefix, a suffix and what is to come between them."""
    getters = lib.llama_vocab_fim_pre, lib.llama_vocab_fim_suf, lib.llama_vocab_fim_mid
    with model_of(vocab).lock:
        tokens = [getter(vocab.handle) for getter in getters]
    return tokens if 0 <= min(tokens) <= max(tokens) < len(vocab) else None


def text_pointer(vocab: Vocab) -> Pointer:
    if not vocab.has_text:
        raise UnsupportedError("this model has no tokenizer: it only takes token ids")
    return vocab.handle


def _fill(kind: str, guess: int, call: Callable[[Pointer, int], int]) -> tuple[Pointer, int]:
    """Call a function that fills a buffer, or returns minus the room that it needs."""
    buffer = ffi.new(kind, guess)
    if (count := call(buffer, guess)) < 0:
        buffer = ffi.new(kind, -count)
        count = call(buffer, -count)
    return buffer, count
