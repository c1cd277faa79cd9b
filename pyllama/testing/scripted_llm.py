"""An LLM in which only the choice of tokens is not real."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pyllama._base import checks
from pyllama.chat.messages import Message
from pyllama.chat.renderer import Renderer
from pyllama.chat.templates import source_of
from pyllama.chat.tools import tools_of
from pyllama.core.sampling.picker import Picker
from pyllama.core.sampling.stages import Greedy
from pyllama.core.text.vocab import Vocab
from pyllama.llm.llm import LLM
from pyllama.llm.options import Options
from pyllama.runtime.constraints.base import Constraint
from pyllama.runtime.request import Request
from pyllama.testing import wording
from pyllama.testing.recital import Recital
from pyllama.testing.replies import Line, line_of

_SETTINGS = {"threads": 1, "gpu_layers": 0, "trial": False, "draft": False}


@dataclass(frozen=True)
class ScriptedRequest:
    """What a `ScriptedLLM` was asked."""

    messages: list[dict[str, Any]]
    """The whole history, in OpenAI's form. It is empty for `complete`."""
    prompt: str = field(repr=False)
    """What the model read, with the template's markup, and `<media>` for an image or a sound."""
    tools: list[str]
    """The names of those that it was given."""
    options: dict[str, Any]
    """Those that were set, by the call, its conversation or the LLM's `defaults`, once checked."""


class ScriptedLLM(LLM):
    """What `scripted` gives."""

    requests: list[ScriptedRequest]
    """Each request for a reply so far, except those that were refused."""

    def __init__(self, replies: object, **settings: Any) -> None:
        from pyllama.testing import blank_model  # its writer is slow to import

        script = _Script(replies)
        template = settings.get("template")
        chosen: dict[str, Any] = {"n_ctx": blank_model.CONTEXT, **_SETTINGS, **settings}
        super().__init__(
            blank_model.path(None if template is None else source_of(template)), **chosen
        )
        self.requests = script.requests
        self._runner.amend_with(script.direct)


def scripted(
    replies: Iterable[object] | Callable[[ScriptedRequest], object], **settings: Any
) -> ScriptedLLM:
    """Give an `LLM` that needs no model, and answers each request with the next of `replies`.

    Options, templates, constraints, parsers, the queue and the cache are the real ones. A token is one
    byte. Sampling options are checked, and then change nothing. A request raises `AssertionError` if no
    reply is left, or if its options would keep a model from saying the next.

    Args:
        replies: Each is a str; a value such as a dataclass or a dict; a `call`; an exception to raise;
            a `reply` of several parts; a `Reply`, which is cut short again if it was; or a function
            that makes one of those from the `ScriptedRequest`. A function in place of the list answers
            every request.
        **settings: Those of `LLM`, such as `template` or `defaults`. `n_ctx` is 1,048,576.

    Example:
        ```python
        with pl.testing.scripted(["Paris."]) as fake:
            assert fake.chat("The capital of France?").text == "Paris."
            assert fake.requests[0].messages[0]["content"] == "The capital of France?"
        ```
    """
    return ScriptedLLM(replies, **settings)


class _Script:
    def __init__(self, replies: object) -> None:
        self.requests: list[ScriptedRequest] = []
        self._lock = threading.RLock()
        self._replies: Iterator[object]
        if _is_function(replies):
            self._replies = itertools.repeat(replies)
        elif isinstance(replies, str | bytes | Mapping) or hasattr(replies, "model_dump"):
            raise checks.invalid("replies", "a list of replies, even for one", replies)
        elif isinstance(replies, Sequence):  # a bad one is refused now
            self._replies = iter(
                [each if _is_function(each) else line_of(each) for each in replies]
            )
        elif isinstance(replies, Iterable):
            self._replies = iter(replies)
        else:
            raise checks.invalid("replies", "a list of replies, or a function", replies)

    def direct(
        self, request: Request, messages: list[Message] | None, options: Options, renderer: Renderer
    ) -> Request:
        vocab, tools = renderer.model.vocab, list(tools_of(options.presentation.tools))
        prompt = _spelled(request.prompt, vocab)
        given = dict(options.keywords)
        if not options.adapters:  # an LLM always sets its own, if only to none
            given.pop("adapters", None)
        try:
            line = self._next(ScriptedRequest(messages or [], prompt, tools, given))
            if line.error and line == Line(error=line.error):
                raise line.error
        except StopIteration as error:  # it would end a caller's loop, and no future can carry it
            raise AssertionError("the script has no reply: it raised StopIteration") from error
        if messages is None:
            words = wording.of_completion(line, options, renderer)
        else:
            words = wording.of_chat(line, messages, options, renderer)
        limits, length = request.limits, len(words.thought) + len(words.rest)
        if line.is_cut and (limits.max_tokens is None or length < limits.max_tokens):
            limits = replace(limits, max_tokens=length)
        recital = Recital(words, line.error, request.constraint or Constraint(), vocab)
        return replace(request, limits=limits, constraint=recital, picker=Picker([Greedy()], 0))

    def _next(self, request: ScriptedRequest) -> Line:
        with self._lock:
            self.requests.append(request)
            upcoming: list[Any] = list(itertools.islice(self._replies, 1))
            if not upcoming:
                raise AssertionError(f"the script has no reply for request {len(self.requests)}")
        return line_of(upcoming[0](request) if _is_function(upcoming[0]) else upcoming[0])


def _spelled(prompt: Sequence[int], vocab: Vocab) -> str:
    runs = itertools.groupby((token for token in prompt if token != vocab.bos), lambda t: t < 0)
    return "".join(
        "<media>" if is_medium else vocab.decode(list(tokens), special=True)
        for is_medium, tokens in runs
    )


def _is_function(given: object) -> bool:
    return callable(given) and not isinstance(given, type)
