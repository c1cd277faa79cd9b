"""Makes the engine write a reply of a script, within whatever constraint its request has."""

import math
from typing import NamedTuple

from pyllama.core.native.engine import Floats
from pyllama.core.text.grammar import Reach
from pyllama.core.text.vocab import Vocab
from pyllama.runtime.constraints.base import Constraint


class Wording(NamedTuple):
    thought: list[int]
    """The reasoning, with the markup around it."""
    rest: list[int]


class Recital(Constraint):
    """Allows one token at a time, and forces none, so that a reply streams as a model's does."""

    def __init__(
        self, wording: Wording, error: BaseException | None, inner: Constraint, vocab: Vocab
    ) -> None:
        assert vocab.eos is not None
        self._tokens = [*wording.thought, *wording.rest, vocab.eos]
        self._said, self._thought = 0, len(wording.thought)
        self._errors, self._inner, self._vocab = [error] if error else [], inner, vocab
        self._fails = error is not None

    def mask(self, logits: Floats, reach: Reach) -> None:
        said, tokens, forced = self._said, self._tokens, self._inner.forced()
        if self._errors and said == len(tokens) - 1:
            raise self._errors.pop()
        if forced and forced[0] != tokens[said] and 0 < said < self._thought:
            tokens[said : self._thought] = forced  # the reasoning has used up its budget
            self._thought = said + len(forced)
        if not forced:
            self._inner.mask(logits, Reach())
        if tokens[said] != forced[0] if forced else logits[tokens[said]] == -math.inf:
            before = self._vocab.decode(tokens[:said], special=True)
            after = self._vocab.decode(tokens[said:-1], special=True)
            raise AssertionError(
                "the request's options do not allow the scripted reply: "
                f"{repr(after[:80]) if after else 'its end'} cannot "
                f"{f'follow {before[-80:]!r}' if before else 'come first'}"
            )
        logits[:], logits[tokens[said]] = -math.inf, 0

    def allows(self, token: int) -> bool:
        return token == self._tokens[self._said] and not self._fails

    def accept(self, token: int) -> None:
        self._inner.accept(token)
        self._said += 1
