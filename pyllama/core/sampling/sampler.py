"""A chain of stages, for a program's own loop or in place of a request's defaults."""

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from numpy.typing import ArrayLike

from pyllama._base import checks
from pyllama._base.reprs import described
from pyllama.core.native import engine
from pyllama.core.native.handle import Resource
from pyllama.core.sampling.picker import Function, Picker
from pyllama.core.sampling.stages import Stage
from pyllama.errors import InvalidArgumentError

if TYPE_CHECKING:
    from typing_extensions import Self

check_seed = checks.Integer(0, 2**64 - 1)


class Sampler(Resource):
    """Runs its stages in order. If the last does not pick a token, one is drawn by its probability.

    As a request's `sampler`, it replaces the defaults. Each request builds its own copy, so one can be
    shared. Options that are passed beside it still apply: biases, penalties and DRY before its stages,
    and the rest after them but before the pick.

    `copy.copy` gives one that goes on from the same history, grammar and place in the random stream.
    `copy.deepcopy` also copies those of its functions that are objects with a state of their own.

    Args:
        *stages: From `pyllama.samplers`, or functions of `(logits, history)` that edit the logits.
        seed: Of the random stream.

    Attributes:
        stages: As given.
        seed: As given.

    Example:
        ```python
        sampler = pl.Sampler(pl.samplers.Temperature(1.5), pl.samplers.TopK(2), seed=1)
        assert sampler.sample([0.1, 3.0, 2.5, -1.0]) in (1, 2)
        ```
    """

    def __init__(self, *stages: Stage | Function, seed: int | None = None) -> None:
        self.stages = stages
        self.seed = None if seed is None else check_seed("seed", seed)
        self._picker = Picker(stages, self.seed)
        self._handle = self._picker.handle

    def __repr__(self) -> str:
        stages = [getattr(stage, "__name__", stage) for stage in self.stages] or ["with no stages"]
        return described(self, *stages, self.seed is not None and f"seed={self.seed}")

    @property
    def history(self) -> list[int]:
        """The tokens sampled or accepted since the last reset."""
        return self._picker.history.copy()

    def sample(self, logits: ArrayLike) -> int:
        """Pick a token from a row of logits, which is left as it was, and accept it."""
        row, picker = engine.floats("logits", logits, "an array of numbers"), self._picker
        if row.ndim != 1 or len(row) < picker.smallest_vocabulary:
            wanted = f"one row of at least {picker.smallest_vocabulary} numbers"
            raise InvalidArgumentError(f"logits must be {wanted}, not of shape {row.shape}")
        if picker.vocab is not None and len(row) != len(picker.vocab):
            raise InvalidArgumentError(
                f"there are {len(row)} logits for {len(picker.vocab)} tokens"
            )
        with self._handle.lock:
            picker.accept([token := picker.choose(row)])
        return token

    def accept(self, tokens: int | Iterable[int]) -> None:
        """Record tokens that were chosen elsewhere, such as a prompt's."""
        size = checks.INT32_MAX if self._picker.vocab is None else len(self._picker.vocab)
        ids = tokens if isinstance(tokens, Iterable) else [tokens]
        self._picker.accept(checks.token_ids("tokens", ids, size))

    def reset(self) -> None:
        """Forget the history, and start the random stream again."""
        self._picker.reset()

    def __copy__(self) -> "Self":
        return self._fill(object.__new__(type(self)), vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Self":
        twin = memo[id(self)] = object.__new__(type(self))
        shared = (self._picker, self._handle, *(s for s in self.stages if isinstance(s, Stage)))
        memo.update({id(each): each for each in shared})
        return self._fill(twin, copy.deepcopy(vars(self), memo))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Sampler cannot be pickled; make another from its stages")

    def _fill(self, twin: "Self", attributes: dict[str, Any]) -> "Self":
        picker = self._picker.cloned(attributes["stages"])
        vars(twin).update(attributes, _picker=picker, _handle=picker.handle)
        return twin
