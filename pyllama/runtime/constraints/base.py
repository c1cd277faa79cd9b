"""What may come next in a reply. One interface; llguidance and the engine's GBNF are behind it."""

import math
from collections.abc import Sequence

import numpy as np

from pyllama.core.native.engine import Floats
from pyllama.core.text.grammar import GrammarState, Reach


class Constraint:
    """This one allows everything."""

    def mask(self, logits: Floats, reach: Reach) -> None:
        """Set to -inf the logits of the tokens that may not come next."""

    def allows(self, token: int) -> bool:
        return True

    def accept(self, token: int) -> None:
        """Move on by a token, sampled or forced."""

    def forced(self) -> Sequence[int]:
        """The tokens that must come next, if any."""
        return ()

    @property
    def finished(self) -> bool:
        """Whether nothing but the end may come next."""
        return False


class Gbnf(Constraint):
    def __init__(self, state: GrammarState) -> None:
        self._state = state

    def mask(self, logits: Floats, reach: Reach) -> None:
        self._state.mask(logits, reach)

    def allows(self, token: int) -> bool:
        return self._state.allows(token)

    def accept(self, token: int) -> None:
        self._state.accept(token)


class Led(Constraint):
    """Some tokens, and then what `inner` allows."""

    def __init__(self, tokens: Sequence[int], inner: Constraint) -> None:
        self._tokens, self._inner = list(tokens), inner

    def mask(self, logits: Floats, reach: Reach) -> None:
        if not self._tokens:
            return self._inner.mask(logits, reach)
        logits[: self._tokens[0]] = logits[self._tokens[0] + 1 :] = -math.inf
        return None

    def allows(self, token: int) -> bool:
        return token == self._tokens[0] if self._tokens else self._inner.allows(token)

    def accept(self, token: int) -> None:
        self._tokens.pop(0) if self._tokens else self._inner.accept(token)

    def forced(self) -> Sequence[int]:
        return tuple(self._tokens) or self._inner.forced()

    @property
    def finished(self) -> bool:
        return not self._tokens and self._inner.finished


class OneOf(Constraint):
    """What any of them allows. Each drops out at the first token that it does not."""

    def __init__(self, *options: Constraint) -> None:
        self._options = options

    def mask(self, logits: Floats, reach: Reach) -> None:
        rows = [logits, *(logits.copy() for _ in self._options[1:])]
        for option, row in zip(self._options, rows, strict=True):
            option.mask(row, reach)
        for row in rows[1:]:
            np.maximum(logits, row, out=logits)

    def allows(self, token: int) -> bool:
        return any(option.allows(token) for option in self._options)

    def accept(self, token: int) -> None:
        if len(self._options) > 1:
            self._options = tuple(option for option in self._options if option.allows(token))
        for option in self._options:
            option.accept(token)

    def forced(self) -> Sequence[int]:
        return self._options[0].forced() if len(self._options) == 1 else ()

    @property
    def finished(self) -> bool:
        return all(option.finished for option in self._options)
