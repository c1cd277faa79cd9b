"""A request's options: checked once, merged here alone, and read as typed values."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast

from pyllama._base import checks
from pyllama.chat.inputs import Presentation
from pyllama.core.model.adapters import Change
from pyllama.llm.keywords import ChatOptions, SamplingOptions
from pyllama.runtime.constraints.triggers import Trigger
from pyllama.runtime.request import Limits

T = TypeVar("T")
CONSTRAINTS = ("schema", "regex", "choices", "grammar")


@dataclass(frozen=True)
class Form:
    """What the answer must look like, and how it is given back."""

    schema: object = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None
    grammar_triggers: Sequence[Trigger] = ()
    show_tokens: bool | Sequence[str] = False
    validate: bool = True
    confidence: bool = False

    @property
    def constraints(self) -> list[str]:
        return [name for name in CONSTRAINTS if getattr(self, name) is not None]


@dataclass(frozen=True)
class Handling:
    """When a request runs, and what it shares with others."""

    priority: int = 0
    timeout: float | None = None
    cache: bool = True
    cache_salt: str = ""

    @property
    def media_salt(self) -> str | None:
        """Under which a projector keeps its results, if at all."""
        return self.cache_salt if self.cache else None


@dataclass(frozen=True)
class Options:
    """Those of the LLM come first, then a conversation's, and then a call's."""

    keywords: Mapping[str, object] = field(default_factory=dict)
    """Those that are set, once checked."""

    def updated(
        self, given: Mapping[str, object], table: type = ChatOptions, beside: Collection[str] = ()
    ) -> "Options":
        """A schema is checked when it is compiled, which is too slow for an event loop."""
        if "n" in given:  # the nearest option, `now`, would be no help
            raise TypeError(
                "unknown option 'n': only chat, complete and their async and streamed forms take "
                "it, so repeat the prompt"
            )
        others = {name: value for name, value in given.items() if name != "schema"}
        own: dict[str, object] = checks.checked(others, table, beside=["schema", *beside])
        if given.get("schema") is not None:
            own["schema"] = given["schema"]
        return self.under(own, drops_constraint=not own.keys().isdisjoint(CONSTRAINTS))

    def over(self, defaults: "Options") -> "Options":
        """Tools, too, take the place of a default constraint."""
        drops = bool(self.keywords.get("tools")) or not self.keywords.keys().isdisjoint(CONSTRAINTS)
        return defaults.under(self.keywords, drops_constraint=drops) if defaults.keywords else self

    @functools.cached_property
    def limits(self) -> Limits:
        return self._view(Limits)

    @functools.cached_property
    def form(self) -> Form:
        return self._view(Form)

    @functools.cached_property
    def presentation(self) -> Presentation:
        return self._view(Presentation)

    @property
    def sampling(self) -> SamplingOptions:
        return checks.part(self.keywords, SamplingOptions)

    @functools.cached_property
    def handling(self) -> Handling:
        return self._view(Handling)

    @property
    def adapters(self) -> Mapping[Change, float]:
        return cast(Mapping[Change, float], self.keywords.get("adapters", {}))

    def under(self, own: Mapping[str, object], *, drops_constraint: bool) -> "Options":
        dropped = (*CONSTRAINTS, "grammar_triggers") if drops_constraint else ()
        return Options({**{k: v for k, v in self.keywords.items() if k not in dropped}, **own})

    def _view(self, kind: type[T]) -> T:
        names = (each.name for each in dataclasses.fields(kind))  # type: ignore[arg-type]
        return kind(**{name: self.keywords[name] for name in names if name in self.keywords})
