"""`Context` and `Batch`: they check their arguments, and call an executor."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from pyllama._base import checks
from pyllama._base.reprs import counted, described
from pyllama.capi import lib
from pyllama.core.context import fitting, micro_batches, parameters, saving
from pyllama.core.context.executor import Executor
from pyllama.core.context.memory import Memory
from pyllama.core.context.state import State, data_of
from pyllama.core.context.step import Mode, Run, Step, fill, starts_of
from pyllama.core.model.model import ModelFile, loaded, require_embeddings_input
from pyllama.core.model.settings import ContextSettings
from pyllama.core.native import engine
from pyllama.core.native.engine import Floats, Pointer
from pyllama.core.native.handle import Resource
from pyllama.errors import ContextFullError, InvalidArgumentError, UnsupportedError

if TYPE_CHECKING:
    from typing_extensions import Unpack

Output = Literal["last", "all", "none"]
_OUTPUTS = checks.Choice({"last": 1, "all": checks.INT32_MAX, "none": 0})


class Context(Resource):
    """The memory and threads with which a model reads sequences, for a program's own loop.

    Threads may share one, and their calls take turns. Another's `decode` replaces what `logits`
    returns, so hold a lock of your own across the pair. Sizes that you leave out shrink if memory is
    short, and the attributes give those in effect.

    Args:
        model: A loaded `Model`.
        n_ctx: Positions in each sequence: the trained length, up to 8,192. A model with learned
            positions stops at its trained length.
        n_seq: Sequences, up to 256 and up to `n_ubatch`.
        cache_tokens: The pool that they share: `n_ctx * n_seq`, rounded up to a multiple of 256.
        **settings: See `ContextSettings`.

    Attributes:
        model: The one that it reads with.
        memory: What it holds of its sequences.
        n_ctx: As in effect.
        n_seq: As given.
        cache_tokens: As in effect.
        n_batch: As in effect.
        n_ubatch: As in effect.

    Raises:
        BackendError: There is not enough memory.
        UnsupportedError: The model cannot run with these settings.

    Example:
        ```python
        with pl.Context(model, n_ctx=64) as context:
            batch = pl.Batch(context)
            batch.add(model.vocab.encode("The capital of France is"))
            context.decode(batch)
            print(model.vocab.piece(context.logits().argmax()))
        ```
    """

    def __init__(
        self,
        model: ModelFile,
        *,
        n_ctx: int | None = None,
        n_seq: int = 1,
        cache_tokens: int | None = None,
        **settings: "Unpack[ContextSettings]",
    ) -> None:
        beside = ["n_ctx", "n_seq", "cache_tokens"]
        checked = checks.checked(settings, ContextSettings, beside=beside)
        self.model = checks.instance("model", model, ModelFile, "a Model")
        self.n_seq = checks.integer("n_seq", n_seq, 1, parameters.MAX_SEQUENCES)
        blueprint = fitting.fitted(model, n_ctx, self.n_seq, cache_tokens, checked)
        self._executor = Executor(blueprint, keeps_logits=True)
        self._handle, traits = self._executor.handle, self._executor.traits
        self.n_ctx, self.cache_tokens = traits.n_ctx, traits.cache_tokens
        self.n_batch, self.n_ubatch = traits.n_batch, traits.n_ubatch
        self.memory = Memory(self._executor)

    def __repr__(self) -> str:
        return described(self, self.model.path.name, f"n_ctx={self.n_ctx}", f"n_seq={self.n_seq}")

    @property
    def threads(self) -> int:
        """The CPU threads. Setting it waits for the step in progress, and sets `threads_batch` too."""
        return self._executor.pool.threads

    @threads.setter
    def threads(self, threads: int) -> None:
        self._executor.set_threads(self._executor.pool.allowed(threads))

    def decode(self, batch: "Batch") -> None:
        """Read a batch. Ctrl-C takes effect when the engine returns, and the step is kept.

        Raises:
            ContextFullError: A sequence or the pool has no room, or the batch must be read at once and
                exceeds `n_ubatch`. The memory is as it was.
        """
        self._run(batch, "causal")

    def encode(self, batch: "Batch") -> None:
        """Run the encoder. Its result replaces the last one, so the decoder's memory is cleared.

        A model such as T5 needs this before `decode`. One with no encoder raises `UnsupportedError`.
        """
        if not self._executor.traits.has_encoder and self.memory.kind != "none":
            raise UnsupportedError(f"a {self.model.architecture} model has no encoder: use decode")
        self._run(batch, "encode")

    def logits(self, index: int = -1) -> Floats:
        """Give a copy of the row at an index of the last batch, or counted back over its outputs."""
        with self._handle.lock:
            _ = self.handle
            if not self._executor.gives_logits:
                raise UnsupportedError("this context gives embeddings, not logits")
            return self._executor.outputs.logits.at(index)

    def embeddings(self, index: int | None = None, *, seq: int | None = None) -> Floats:
        """Give the embedding of a token, indexed as for `logits`; with pooling, that of a `seq`.

        With pooling there are no logits. An encoder, non-causal attention and any pooling but `"last"`
        need the whole batch to fit in `n_ubatch`.

        Raises:
            UnsupportedError: The context was made with neither `embeddings` nor `pooling`.
        """
        traits, outputs = self._executor.traits, self._executor.outputs
        with self._handle.lock:
            _ = self.handle
            if not traits.embeds:
                raise UnsupportedError("make the context with embeddings=True to get them")
            if (index if traits.pools else seq) is not None:
                wanted = (
                    "pools, so pass seq=" if traits.pools else "does not pool, so pass an index"
                )
                raise InvalidArgumentError(f"this context {wanted}")
            if not traits.pools:
                return outputs.embeddings.at(-1 if index is None else index)
            if (seq := self._seq(0 if seq is None else seq)) not in outputs.pooled.keys:
                raise InvalidArgumentError(f"sequence {seq} was not in the last batch")
            return outputs.pooled.get(seq)

    def save(self, seq: int = 0) -> State:
        """Copy a sequence. A model with no memory, or with an encoder, raises `UnsupportedError`."""
        with self._handle.lock:
            return State(saving.save(self._executor, self._seq(seq)))

    def restore(self, state: State, seq: int = 0) -> None:
        """Replace a sequence with a state. `logits()` is then the row after its last token.

        Under other weights or cache settings, its tokens are read again. A failure leaves the sequence
        as it was, unless that was a copy and the pool has no room for it alone: it is then empty.

        Raises:
            StateError: It is of another architecture or vocabulary, or has no tokens to read again.
            ContextFullError: It does not fit.
        """
        data = data_of(checks.instance("state", state, State, "a State"))
        with self._handle.lock:
            saving.restore(self._executor, data, self._seq(seq))

    def _seq(self, seq: int) -> int:
        return checks.integer("seq", seq, 0, self.n_seq - 1)

    def _run(self, batch: "Batch", mode: Mode) -> None:
        executor = self._executor
        with self._handle.lock:
            _ = self.handle
            executor.check(step := Step(_runs_of(batch, executor), mode=mode))
            if executor.traits.window and step.size > self.n_ubatch:
                micro_batches.read(executor, step)
            else:
                executor.run(step)


class Batch(Resource):
    """Tokens or input embeddings, for any of a context's sequences.

    Positions are given when it is decoded, and follow on from what each sequence then holds.
    """

    def __init__(self, context: Context) -> None:
        self._executor = executor_of(checks.instance("context", context, Context, "a Context"))
        self._runs: list[Run] = []
        self._length = 0
        with self._executor.lock:
            self._handle = self._executor.new_batch()

    def __repr__(self) -> str:
        sequences = counted(len({run.seq for run in self._runs}), "sequence")
        return described(self, f"of {counted(self._length, 'token')} in {sequences}")

    def __len__(self) -> int:
        return self._length

    @property
    def handle(self) -> Pointer:
        """The C pointer, holding the entries at the positions that they would get now."""
        with self._executor.lock, self._handle.lock:
            fill(
                self._handle.pointer,
                self._runs,
                starts_of(self._runs, self._executor.sequences.end),
            )
            return self._handle.pointer

    def add(self, tokens: Iterable[int], seq: int = 0, output: Output = "last") -> int:
        """Append tokens to a sequence, with `output` for the last, all or none of them.

        Returns:
            The last one's index, for `Context.logits`.

        Raises:
            ContextFullError: The batch would hold over `n_batch`.
        """
        n_vocab = len(self._executor.model.vocab)
        return self._append(checks.token_ids("tokens", tokens, n_vocab), seq, output)

    def add_embeddings(self, embeddings: ArrayLike, seq: int = 0, output: Output = "last") -> int:
        """As `add`, for rows that take the place of tokens' input embeddings."""
        require_embeddings_input(self._executor.model)
        width = loaded(self._executor.model).input_width
        wanted = f"finite numbers, in rows of {width}"
        matrix = np.atleast_2d(engine.floats("embeddings", embeddings, wanted))
        if matrix.shape[1:] != (width,):
            raise InvalidArgumentError(f"embeddings must be {wanted}, not of shape {matrix.shape}")
        if not np.isfinite(matrix).all():
            raise InvalidArgumentError(f"embeddings must be {wanted}, with no NaN or infinity")
        return self._append(matrix, seq, output)

    def clear(self) -> None:
        """Empty it, to be filled again."""
        with self._handle.lock:
            lib.llama_batch_ext_clear(self._handle.pointer)
            self._runs, self._length = [], 0

    def _append(self, entries: list[int] | Floats, seq: int, output: Output) -> int:
        traits = self._executor.traits
        seq = checks.integer("seq", seq, 0, traits.n_seq - 1)
        outputs = min(_OUTPUTS("output", output), len(entries))
        if not len(entries):
            raise InvalidArgumentError("there is nothing to add: the list is empty")
        with self._handle.lock:
            _ = self._handle.pointer
            if (needed := self._length + len(entries)) > traits.n_batch:
                message = f"the batch would hold {needed} tokens, and n_batch is {traits.n_batch}"
                raise ContextFullError(message, needed, traits.n_batch)
            self._runs.append(Run(seq, entries, outputs))
            self._length = needed
            return needed - 1


def executor_of(owner: Context | Batch) -> Executor:
    return owner._executor  # noqa: SLF001


def _runs_of(batch: Batch, executor: Executor) -> list[Run]:
    if executor_of(checks.instance("batch", batch, Batch, "a Batch")) is not executor:
        raise InvalidArgumentError("this batch was made for another context")
    _ = batch._handle.pointer  # noqa: SLF001
    return batch._runs.copy()  # noqa: SLF001
