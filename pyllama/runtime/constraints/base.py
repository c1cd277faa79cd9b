"""What may come next in a reply. One interface; llguidance and the engine's GBNF are behind it."""

import math
from collections.abc import Sequence

from pyllama.core.native.engine import Floats
from pyllama.core.text.grammar import GrammarState, Reach
from pyllama.errors import InvalidArgumentError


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


class Lenient(Constraint):
    """Lets go once its grammar breaks, as a lazy one does on a token that runs past its trigger.

    What is then written is still parsed, and comes back as text if it is no call.
    """

    def __init__(self, inner: Constraint) -> None:
        self._inner = inner

    def mask(self, logits: Floats, reach: Reach) -> None:
        self._inner.mask(logits, reach)

    def allows(self, token: int) -> bool:
        return self._inner.allows(token)

    def accept(self, token: int) -> None:
        try:
            self._inner.accept(token)
        except InvalidArgumentError:
            self._inner = Constraint()


class Opening(Constraint):
    """Some tokens, and then anything."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = list(tokens)

    def mask(self, logits: Floats, reach: Reach) -> None:
        for token in self._tokens[:1]:
            logits[:token] = logits[token + 1 :] = -math.inf

    def allows(self, token: int) -> bool:
        return self._tokens[:1] in ([], [token])

    def accept(self, token: int) -> None:
        del self._tokens[:1]

    def forced(self) -> Sequence[int]:
        return tuple(self._tokens)


class Both(Constraint):
    """What the two allow. Only the first forces tokens."""

    def __init__(self, first: Constraint, second: Constraint) -> None:
        self._first, self._second = first, second

    def mask(self, logits: Floats, reach: Reach) -> None:
        self._first.mask(logits, Reach())
        self._second.mask(logits, reach)

    def allows(self, token: int) -> bool:
        return self._first.allows(token) and self._second.allows(token)

    def accept(self, token: int) -> None:
        self._first.accept(token)
        self._second.accept(token)

    def forced(self) -> Sequence[int]:
        return self._first.forced()
