"""A chat that keeps its messages, and runs its tools."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from pyllama._base import checks
from pyllama._base.reprs import counted, described
from pyllama.chat import messages as chat_messages
from pyllama.chat.messages import Message, Messages
from pyllama.chat.tools import Tool, ToolLike, tools_of
from pyllama.core.context.state import StateData
from pyllama.errors import ContextFullError, Error, InvalidArgumentError
from pyllama.llm import prepare
from pyllama.llm.conversations import conversation_file, stored_options
from pyllama.llm.conversations.calling import Approve, Caller
from pyllama.llm.conversations.file_objects import File, name_of
from pyllama.llm.conversations.history import History
from pyllama.llm.conversations.turn import Script, Turn
from pyllama.llm.keywords import ChatOptions
from pyllama.llm.options import Options
from pyllama.llm.results import Reply, Value
from pyllama.llm.runner import Runner
from pyllama.runtime.cache.prefixes import common_prefix

if TYPE_CHECKING:
    from typing_extensions import Unpack

Overflow = Literal["raise", "drop_oldest"]
Schema = Mapping[str, Any] | None
Retrieved = str | Iterable[str]

_OVERFLOW = checks.Choice({"raise": "raise", "drop_oldest": "drop_oldest"})


class Conversation:
    """Keeps a chat's messages, and runs its tools. It comes from `LLM.conversation`.

    A turn that fails or is cancelled leaves it as it was. There is one turn at a time: starting another
    cancels one that was left unread, and raises while another thread or task is reading one. So do
    `undo` and setting `system`. Turns are counted by the user's messages.
    """

    def __init__(
        self,
        runner: Runner,
        history: History,
        overflow: str,
        max_rounds: int,
        options: Options,
        approve: Approve | None,
    ) -> None:
        if not (approve is None or callable(approve)):
            raise checks.invalid("approve", "a function of a ToolCall", approve)
        self._approve = approve
        self._runner, self._history = runner, history
        self._overflow = _OVERFLOW("overflow", overflow)
        self._max_rounds = checks.integer("max_rounds", max_rounds)
        self._tools = tools_of(options.presentation.tools)
        self._options = options.updated({"tools": self._tools.values()})
        self._turn: weakref.ref[Turn[Any]] | None = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return described(
            self,
            f"of {counted(len(self._history.messages), 'message')}",
            self.dropped and f"{self.dropped:,} dropped",
            self._tools and counted(len(self._tools), "tool"),
            f"with {self._runner.model.path.name}",
        )

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the OpenAI-style messages so far, with those that the model no longer sees."""
        return copy.deepcopy(self._history.messages)

    @property
    def system(self) -> str | None:
        """The text of the system message with which it starts, or None. It may be set."""
        for message in self._history.opening:
            if isinstance(content := message["content"], str):
                return content
            return "\n".join(part["text"] for part in content if isinstance(part, dict))
        return None

    @system.setter
    def system(self, text: str | None) -> None:
        if not isinstance(text, str | None):
            raise checks.invalid("system", "a str (a history goes in messages=)", text)
        said = [] if text is None else chat_messages.checked([{"role": "system", "content": text}])
        with self._lock:
            self._end_the_last_turn()
            self._history = self._history.opened_by(said)

    @property
    def dropped(self) -> int:
        """How many of the oldest messages `"drop_oldest"` keeps out of the prompt."""
        return len(self._history.messages) - len(self._history.shown())

    def send(
        self,
        message: Messages | None = None,
        *,
        context: Retrieved | None = None,
        redo: int | None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[Value]:
        """Say something, run the tools that the model calls, and return its last reply.

        Calls run in order, and async ones that follow one another run together. Their arguments are
        converted to the annotated types. A result may be a str, media or a list of both, and any other
        is sent as JSON. The model is told of a call that was invalid or not approved, which is not run,
        and of the exception that a tool raised. A required call binds only the first round, and a call
        that `max_tokens` cut short is not kept.

        If a tool that is called has no function, the turn ends and none of that reply's calls is run.
        Send their results as `tool` messages.

        Args:
            message: A str, a list of strs and media, a message dict, or a list of those dicts.
                With none, the model answers the user's or a tool's message that comes last.
            context: Retrieved text, or a list of such, to show before the user's message. It stays
                until the user's next, so a retry has it too, and is in no `messages` or file.
            redo: Take the place of this turn and all after it: 0 is the first, and -1 the last. With a
                `message` that is an edit, and with none a retry.
            schema: For the answer that follows the calls. With any other constraint, the model calls
                no tools unless you pass `tool_choice`.
            **options: For this turn alone, over the conversation's.

        Raises:
            ContextFullError: The prompt does not fit, and `overflow` does not make it.
            InvalidArgumentError: A message or an option is wrong, or another turn is being read.
        """
        return self.stream(message, context=context, redo=redo, schema=schema, **options).result()

    async def asend(
        self,
        message: Messages | None = None,
        *,
        context: Retrieved | None = None,
        redo: int | None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Reply[Value]:
        """As `send`, in an event loop. A tool that is not async runs in a thread."""
        turn = self.stream(message, context=context, redo=redo, schema=schema, **options)
        return await turn.aresult()

    def stream(
        self,
        message: Messages | None = None,
        *,
        context: Retrieved | None = None,
        redo: int | None = None,
        schema: type[Value] | Schema = None,
        **options: Unpack[ChatOptions],
    ) -> Turn[Value]:
        """As `send`, and give a `Turn` at once, for `for` or `async for`."""
        given = [message] if isinstance(message, Mapping) else message
        said = [] if given is None else chat_messages.copied(given)
        retrieved = None if context is None else _joined(context)
        asked = self._options.updated({**options, "schema": schema})
        _require_whole_replies(asked)
        with self._lock:
            history = _to_answer(self._history, said, redo, retrieved)
            self._end_the_last_turn()
            if options.get("cache") is False:
                history = history._replace(is_private=True)
            if history.is_private and options.get("cache") is None:  # its prompt holds that turn
                asked = asked.updated({"cache": False})
            turn: Turn[Value] = Turn(functools.partial(self._script, history, asked))
            self._turn = weakref.ref(turn)
        return turn

    astream = stream
    """The same as `stream`."""

    def undo(self, turns: int = 1) -> list[dict[str, Any]]:
        """Take back the last `turns`, and return their messages.

        Raises:
            InvalidArgumentError: There are not so many, or a turn is being read.
        """
        count = checks.integer("turns", turns)
        with self._lock:
            history = self._history
            if count > len(starts := history.turns):
                raise InvalidArgumentError(
                    f"cannot undo {counted(count, 'turn')}: the conversation has {len(starts)}"
                )
            self._end_the_last_turn()
            stop = starts[-count] if count else len(history.messages)
            self._history = history.until(stop)
        return copy.deepcopy(history.messages[stop:])

    def fork(self) -> Conversation:
        """A copy that goes its own way from the same cached tokens, as `copy.copy` also gives."""
        return Conversation(
            self._runner,
            self._history,
            self._overflow,
            self._max_rounds,
            self._options,
            self._approve,
        )

    def __copy__(self) -> Conversation:
        return self.fork()

    def __deepcopy__(self, memo: object) -> Conversation:
        return self.fork()

    def export(self) -> list[dict[str, Any]]:
        """Give `messages` as plain JSON data, for `json.dumps` and `LLM.conversation(messages=)`.

        Media become inline parts, as for `save`. A `Raw` becomes plain text, so that what comes back
        from a database or a browser can hold no control token.
        """
        chat_messages.require_decodable(messages := self._history.messages)
        return [conversation_file.as_json(message) for message in messages]

    def save(self, path: File, *, snapshot: bool = True) -> None:
        """Write a file for `LLM.load_conversation`, or raise `StateError` and leave the old one.

        It keeps the messages, the options, the adapters in use and the tools' definitions. Media are
        kept without loss, as inline parts, and are refused over the limit for those.

        Args:
            path: A path, or a binary file object, which is written where it stands and left open. A
                failure may leave a part in that.
            snapshot: Also keep a state that saves reading the messages again, and is thousands of
                times their size. There is none with adapters, or if a turn had `cache=False`.
        """
        history, runner = self._history, self._runner
        chat_messages.require_decodable(history.messages)
        adapters = self._options.over(runner.defaults).adapters
        document = conversation_file.SavedConversation(
            history.messages,
            [tool.stored for tool in self._tools.values()],
            self._overflow,
            self._max_rounds,
            stored_options.encoded(self._options.updated({"adapters": adapters or None})),
            history.shown_from,
            runner.traits.positions,
            history.is_private,
        )
        state = self._next_prefix(history) if checks.boolean("snapshot", snapshot) else None
        conversation_file.save(path, document, runner.fingerprints, state)

    def _end_the_last_turn(self) -> None:
        """Or it would later put back the history from which it started. The caller holds the lock."""
        if (last := self._turn and self._turn()) and not last.give_way():
            raise InvalidArgumentError(
                "the last turn is still going on: finish or cancel it, or fork"
            )

    def _next_prefix(self, history: History) -> StateData | None:
        """That with which the next prompt will start, whatever is said next."""
        runner, options = self._runner, self._options.over(self._runner.defaults)
        is_private = history.is_private or not options.handling.cache
        if options.adapters or is_private or runner.traits.has_encoder:
            return None
        try:
            asked = (history.extended(chat_messages.copied(text)).shown() for text in ("a", "1"))
            first, second = (runner.render(messages, options).tokens for messages in asked)
        except Error:
            return None  # the messages are worth saving all the same
        shared = first[: min(common_prefix(first, second), runner.traits.positions - 1)]
        return runner.state_of(shared, options) if shared and shared[0] >= 0 else None

    def _script(self, history: History, options: Options, cancelled: threading.Event) -> Script:
        tools = yield functools.partial(_prepared, history, options.presentation.tools)
        caller = Caller(tools, self._approve, self._runner.why_unseen, cancelled)
        is_text = options.form.constraints and options.form.schema is None
        is_silent = is_text and "tool_choice" not in options.keywords
        options = options.updated(
            {"tools": tools.values(), "tool_choice": "none" if is_silent else None}
        )
        for rounds_left in reversed(range(self._max_rounds + 1)):
            if not rounds_left:
                options = options.updated({"tool_choice": "none"})
            if self._overflow == "drop_oldest":
                history = yield functools.partial(self._fitted, history, options)
            shown = chat_messages.copied(history.shown())
            reply: Reply[Any] = yield self._runner.start(prepare.chat, shown, options)
            # A call that was cut short gets no result, so it must not be shown as made.
            calls = reply.tool_calls if reply.finish_reason == "tool_calls" else []
            said = dataclasses.replace(reply, tool_calls=calls).message
            history = history.extended(chat_messages.checked([said]))
            runnable = all(call.error or tools[call.name].function for call in reply.tool_calls)
            if reply.finish_reason != "tool_calls" or not runnable:
                break
            results = yield from caller.results(reply.tool_calls)
            answers = [
                {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": result}
                for call, result in zip(reply.tool_calls, results, strict=True)
            ]
            history = history.extended(chat_messages.checked(answers))
            options = options.updated({"tool_choice": "auto"})  # a required call has now been made
        with self._lock:
            if cancelled.is_set() or reply.finish_reason == "cancelled":
                return dataclasses.replace(reply, finish_reason="cancelled")
            self._history = history
        return reply

    def _fitted(self, history: History, options: Options) -> History:
        def length(messages: list[Message]) -> float:
            try:
                return len(self._runner.render(messages, options).tokens)
            except ContextFullError:
                return math.inf

        n_ctx = self._runner.traits.positions
        most = options.over(self._runner.defaults).limits.max_tokens
        return history.within(n_ctx - min(most or n_ctx // 4, n_ctx // 2), length)


def restored(
    runner: Runner,
    file: File,
    overflow: str | None,
    max_rounds: int | None,
    approve: Approve | None,
    given: Mapping[str, object],
) -> Conversation:
    document, state = conversation_file.load(file, runner.fingerprints)
    saved = stored_options.decoded(document.options, runner.model, given.keys(), name_of(file))
    options = saved.updated({"tools": document.tools, **given})
    overflow, n_ctx = overflow or document.overflow, runner.traits.positions
    # With more room than it had, it may show more again.
    is_tight = overflow == "drop_oldest" and n_ctx <= document.n_ctx
    history = History(
        document.messages, document.shown_from if is_tight else 0, document.is_private
    )
    rounds = document.max_rounds if max_rounds is None else max_rounds
    talk = Conversation(runner, history, overflow, rounds, options, approve)
    if state and state.length < n_ctx and options.over(runner.defaults).handling.cache:
        runner.insert(state, options)
    return talk


def _require_whole_replies(options: Options) -> None:
    shown = options.presentation
    opens_reply = shown.add_generation_prompt is not False and not shown.continue_final_message
    if not (opens_reply and options.form.validate):
        raise InvalidArgumentError(
            "a conversation cannot use continue_final_message, add_generation_prompt or validate: "
            "use chat"
        )


def _to_answer(
    history: History, said: list[Message], redo: int | None, context: str | None
) -> History:
    if redo is not None:
        if not (starts := history.turns):
            raise InvalidArgumentError("there is no turn to redo: the user has said nothing yet")
        start = starts[checks.integer("redo", redo, -len(starts), len(starts) - 1)]
        history = history.until(start if said else start + 1)
    history = history.extended(said)
    if not (said or any(last["role"] in ("user", "tool") for last in history.messages[-1:])):
        raise InvalidArgumentError(
            "there is nothing to answer: pass a message, or redo=-1 to retry"
        )
    if context and not history.turns:
        raise InvalidArgumentError("context goes before a user's message, and there is none")
    return history if context is None else history._replace(context=context)


def _joined(context: Retrieved) -> str:
    """As plain text, even of a Raw."""
    wanted = "a str or a list of them"
    texts = [context] if isinstance(context, str) else checks.items("context", context, wanted)
    return "\n\n".join(filter(None, (checks.text("each text of context", text) for text in texts)))


def _prepared(history: History, tools: Sequence[ToolLike | Tool]) -> dict[str, Tool]:
    """What is too slow for an event loop: decoding inline media, and describing tools."""
    chat_messages.decoded(history.messages)
    return tools_of(tools)
