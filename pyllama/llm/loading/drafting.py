"""Opens what an LLM drafts with: a head, a smaller model, or nothing but the text."""

import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from pyllama._base.progress import Progress
from pyllama.core.context.executor import Executor
from pyllama.core.context.fitting import Blueprint
from pyllama.core.head import Head
from pyllama.core.model import heads
from pyllama.core.model.files.header import Header
from pyllama.core.model.heads import HeadFile
from pyllama.core.model.model import ModelFile, loaded
from pyllama.errors import Error, UnsupportedError
from pyllama.llm.loading.home import Home
from pyllama.runtime.drafting.drafts import Drafts
from pyllama.runtime.drafting.head import HeadAccount
from pyllama.runtime.drafting.small_model import DraftModel
from pyllama.sources import Source, resolve
from pyllama.sources.opening import Model, opened

Draft = bool | Source | Model | None
Guesser = ModelFile | HeadFile | bool
"""True is the text's own repeats, and False is no drafts."""

_SHARED_WITH_DRAFT = ("gpu_layers", "devices", "rpc", "fit_tokens", "trial")


def open_guesser(
    draft: Draft, home: Home, target: Model, progress: Progress, owned: ExitStack
) -> Guesser:
    if draft is True:
        return _own_head(home, target, progress) or True
    if draft is None or draft is False or draft == "ngram":
        return bool(draft)
    is_word = isinstance(draft, str) and not ({"/", "."} & {*draft} or os.path.exists(draft))  # noqa: PTH110
    if is_word or not isinstance(draft, str | os.PathLike | Model):
        raise UnsupportedError(
            f'draft={draft!r} is not supported: pass True, False, "ngram", a head or a smaller model'
        )
    if loaded(target).has_encoder:
        raise UnsupportedError("a draft model cannot see an encoder's result: pass True or False")
    path = draft.path if isinstance(draft, Model) else resolve(draft, progress=progress)
    if head := _head_in(path, target, loaded(draft).header if isinstance(draft, Model) else None):
        return head
    shared = {k: v for k, v in loaded(target).settings.items() if k in _SHARED_WITH_DRAFT}
    model = draft if isinstance(draft, Model) else opened(path, shared, progress, owned)
    if model.vocab.digest != target.vocab.digest:
        raise UnsupportedError(f"the draft model {model.path} has another vocabulary")
    return model


def start(guesser: Guesser, executors: Sequence[Executor], blueprint: Blueprint) -> Drafts:
    """The executors are the target's, which has this blueprint, and a draft model's."""
    target = executors[0]
    if isinstance(guesser, bool):
        return Drafts(target, None, is_on=guesser)
    if isinstance(guesser, HeadFile):
        return Drafts(target, HeadAccount(Head(guesser, target, blueprint)), is_on=True)
    small = executors[1]
    if small.traits.has_encoder or small.traits.positions < target.traits.positions:
        raise UnsupportedError(
            f"a draft model needs room for {target.traits.n_ctx} tokens, and no encoder"
        )
    cost = small.model.weight_bytes / target.model.weight_bytes
    return Drafts(target, DraftModel(small, cost), is_on=True)


def _own_head(home: Home, model: Model, progress: Progress) -> HeadFile | None:
    if head := loaded(model).loader.head:
        return head
    if not model.path.exists():
        return None
    try:
        path = home.head(progress)
        return _head_in(path, model) if path else None
    except Error as error:
        warnings.warn(f"the model's MTP head is not used: {error}", RuntimeWarning, stacklevel=4)
        return None


def _head_in(path: Path, model: Model, header: Header | None = None) -> HeadFile | None:
    if head := heads.alone_in(path.absolute(), header or Header.read(path)):
        heads.require_match(head, loaded(model).header, model.n_layer, len(model.vocab))
        if tried := loaded(model).loader.tried:
            tried.try_head(head)
    return head
