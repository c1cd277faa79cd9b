"""From a call's arguments to a job for the scheduler: all the slow work before a request queues."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pyllama import _checks
from pyllama.chat.markup import Markup, frame_between
from pyllama.chat.messages import Message, decoded
from pyllama.chat.options import inputs_for, reasoning_budget
from pyllama.chat.parsing import Parser
from pyllama.chat.prompt import Prompt, PromptLike
from pyllama.chat.renderer import Rendered, Renderer
from pyllama.chat.tools import tools_of
from pyllama.core.grammar import GrammarState
from pyllama.core.media import Media
from pyllama.core.projector import Projector
from pyllama.core.stepper import Stepper
from pyllama.core.template import Inputs, Rendering
from pyllama.errors import ContextFullError, InvalidArgumentError, UnsupportedError
from pyllama.runtime.constraints import Both, Constraint, Gbnf, Lenient, Opening
from pyllama.runtime.jobs import Generation
from pyllama.runtime.options import CONSTRAINTS, defaults_for, make_sampler
from pyllama.runtime.reasoning import Budgeted, Frame, Framed
from pyllama.runtime.shifting import Shifting
from pyllama.runtime.triggers import Triggered
from pyllama.tasks.transcript import Transcript

if TYPE_CHECKING:
    from pyllama.runtime.guidance import Compiler

Options = Mapping[str, Any]
_SMALLEST_SHIFT = 4
# For Qwen's syntax, upstream repeats this rule even when asked for a single call.
_REPEATED_CALL = re.compile(r"^(tool-calls ::= \(tool-call\?? space\))\+$", re.MULTILINE)
_ANY_OTHER_TOOL = " | tool-undeclared"  # which it allows in LFM2's


class Preparer:
    """For one chat template, since that decides which tokens are markers."""

    def __init__(
        self, context: Stepper, template: str | None, projector: Callable[[], Projector]
    ) -> None:
        model = context.model
        self._vocab = model.vocab
        self._n_ctx, self._n_ubatch = context.max_positions, context.n_ubatch
        self.first_token = context.first_token
        self.renderer = Renderer(model, self._n_ctx, template, projector)
        self._defaults = defaults_for(model.metadata)

    def completion(
        self, prompt: PromptLike, options: Options, transcript: Transcript
    ) -> Generation:
        checked, constraint = self.tokenized(prompt), self._constraint(options, transcript)
        if not (tags := options.get("thinking_tags")):
            return self._job(checked, options, transcript, constraint, ())
        text = checked.text or self._vocab.decode(checked.tokens, special=True)
        frame = frame_between(tags, text, self.renderer.encoder, _last_thought(options))
        constraint = self._around_reasoning(constraint, frame, options, transcript)
        return self._job(checked, options, transcript, constraint, {*frame.opening, *frame.closing})

    def tokenized(self, prompt: PromptLike) -> Prompt:
        """With a list of tokens that is the caller's to change."""
        encoder = self.renderer.encoder
        if isinstance(prompt, str):
            closing = [] if self.first_token is None else self._vocab._closing
            return Prompt(prompt, [*encoder.prompt(prompt), *closing])
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | Media):
            wanted = "a str, an Image or an Audio"
            for part in (part for part in prompt if not isinstance(part, str | Media)):
                raise _checks.invalid("each part of a prompt", wanted, part)
            return self.renderer.joined(prompt)
        if not isinstance(prompt, Prompt):
            return Prompt("", encoder.prompt(prompt))
        if prompt._spans and prompt._projector is not self.renderer.projector():
            raise InvalidArgumentError(
                "this Prompt's media were rendered by another LLM or projector"
            )
        tokens = encoder.with_media(prompt) if prompt._spans else encoder.prompt(prompt)
        return dataclasses.replace(prompt, tokens=tokens)

    def chat(self, messages: list[Message], options: Options, transcript: Transcript) -> Generation:
        transcript.tools = tools_of(options.get("tools", ()))
        inputs = self._inputs(decoded(messages), {**options, "tools": transcript.tools.values()})
        prompt, syntax = self.renderer.render(inputs)
        if not inputs.opens_reply:  # what follows is no reply, and has no format
            return self.completion(prompt, options, transcript)
        uses_tools = bool(inputs.tools) and inputs.tool_choice != "none"
        has_markup = bool(syntax.markup or syntax.reasoning_ends)
        splits = options.get("split_reasoning", True)
        if uses_tools or (has_markup and splits):
            transcript.parser = Parser(syntax, continues=inputs.continues, splits_reasoning=splits)

        budget = reasoning_budget(options)
        markup = self.renderer.markup(inputs, syntax, _last_thought(options))
        constraint = self._constraint(options, transcript)
        if constraint and uses_tools:
            raise InvalidArgumentError(
                "a constraint leaves no room for tool calls: drop one of them"
            )
        if uses_tools:
            constraint = self._calling(inputs, syntax, markup, budget)
        elif (constraint and has_markup) or (syntax.reasoning_ends and budget is not None):
            frame = markup.frame(to_answer=True)
            constraint = self._around_reasoning(constraint, frame, options, transcript)

        stops = (*options.get("stop", ()), *(stop.encode() for stop in syntax.stops))
        return self._job(
            prompt, {**options, "stop": stops}, transcript, constraint, syntax.visible_tokens
        )

    def render(self, messages: list[Message], options: Options) -> Rendered:
        return self.renderer.render(self._inputs(messages, options))

    def _inputs(self, messages: list[Message], options: Options) -> Inputs:
        inputs = inputs_for(messages, tools_of(options.get("tools", ())), options)
        if inputs.tools and not self.renderer.template_for(inputs).compiled.calls_in_parallel:
            if options.get("parallel_tool_calls"):
                raise UnsupportedError("this chat template cannot show parallel tool calls")
            return inputs._replace(parallel_tool_calls=False)
        return inputs

    def _job(
        self,
        prompt: Prompt,
        options: Options,
        transcript: Transcript,
        constraint: Constraint | None,
        visible: Collection[int],
    ) -> Generation:
        tokens, source = prompt.tokens, []
        shifts = options.get("context_shift", False)
        if shifts and (self.first_token is not None or self._n_ctx < _SMALLEST_SHIFT):
            raise UnsupportedError(
                f"context_shift needs a model with no encoder, and n_ctx of {_SMALLEST_SHIFT} or more"
            )
        needed = 0 if shifts else len(tokens) + (self.first_token is None)
        require_room(len(tokens), needed, self._n_ctx)
        for count in (len(span.rows) for span in prompt._spans if span.at_once):
            if count > self._n_ubatch:
                message = (
                    f"an image's {count} tokens need one step, and n_ubatch is {self._n_ubatch}"
                )
                raise ContextFullError(message, count, self._n_ubatch)
        if self.first_token is not None:
            tokens, source, options = [self.first_token], tokens, {**options, "cache": False}
            transcript.starts_a_text = constraint is None
        return (Shifting if shifts else Generation)(
            transcript.channel,
            tokens,
            make_sampler(options, self._defaults, self._vocab),
            self._vocab,
            self._n_ctx,
            options,
            constraint,
            self._visible(options, visible),
            spans=prompt._spans,
            source=source,
        )

    def _around_reasoning(
        self, inner: Constraint | None, frame: Frame, options: Options, transcript: Transcript
    ) -> Constraint:
        """The budget binds the reasoning, and `inner` the rest."""
        budget = reasoning_budget(options)
        if inner is None or isinstance(inner, Triggered):
            return Budgeted(inner or Constraint(), frame, self._vocab, budget)
        framed = Framed(inner, frame, self._vocab, budget)
        transcript.answer = framed.answer
        return framed

    def _visible(self, options: Options, markup: Collection[int]) -> Collection[int]:
        """A grammar reads a control token as its spelling, so the text must too."""
        if (shown := options.get("show_tokens")) is True or "grammar" in options:
            return self._vocab.control_tokens
        if not shown:
            return markup
        return {*markup, *(token for text in shown for token in self.renderer.encoder.markup(text))}

    def _constraint(self, options: Options, transcript: Transcript) -> Constraint | None:
        given = [name for name in CONSTRAINTS if name in options]
        if options.get("grammar_triggers") and "grammar" not in given:
            raise InvalidArgumentError("grammar_triggers needs a grammar")
        if not given:
            return None
        if len(given) > 1:
            raise InvalidArgumentError(f"{' and '.join(given)} cannot be used together")
        transcript.convert = str
        if "grammar" in options:
            grammar = Gbnf(GrammarState(self._vocab, options["grammar"]))
            if triggers := options.get("grammar_triggers"):
                return Triggered(grammar, triggers, self._vocab, self.renderer.encoder.spell)
            return grammar

        from pyllama.runtime import guidance  # slow to import

        if "regex" in options:
            return self._compiler.start("regex", guidance.regex_grammar(options["regex"]))
        if "choices" in options:
            return self._compiler.start("choices", guidance.choices_grammar(options["choices"]))

        from pyllama.chat.schemas import schema_of

        schema = schema_of("schema", options["schema"])
        transcript.convert = schema.load
        grammar_text = guidance.schema_grammar(schema.for_grammar)
        return self._compiler.start("schema", grammar_text, schema.document)

    def _calling(
        self, inputs: Inputs, syntax: Rendering, markup: Markup, budget: int | None
    ) -> Constraint:
        """Keeps calls to the template's syntax. A lazy grammar waits for one to begin."""
        required, grammar = inputs.tool_choice == "required", Constraint()
        is_lazy = bool(syntax.trigger_tokens or syntax.trigger_patterns)
        if text := syntax.grammar.replace(_ANY_OTHER_TOOL, ""):
            if not inputs.parallel_tool_calls:
                text = _REPEATED_CALL.sub(r"\1", text)
            state = GrammarState(
                self._vocab, text, "root", syntax.trigger_patterns, syntax.trigger_tokens
            )
            # Any other describes the whole turn, of which the prompt has written the start.
            for token in () if is_lazy else self.renderer.encoder.markup(syntax.generation_prompt):
                state.accept(token)
            grammar = Lenient(Gbnf(state))
        elif required:
            raise UnsupportedError("this chat template has no grammar to require a call with")

        frame = markup.frame(to_answer=False)
        # Upstream's grammar would let the model talk for as long as it likes before a required call.
        if required and not is_lazy and (opening := markup.call_opening()):
            return Both(Framed(Opening(opening), frame, self._vocab, budget), grammar)
        if is_lazy:
            return Budgeted(grammar, frame, self._vocab, budget)
        return Both(Budgeted(Constraint(), frame, self._vocab, budget), grammar)

    @cached_property
    def _compiler(self) -> Compiler:
        from pyllama.runtime.guidance import Compiler

        encoder = self.renderer.encoder
        return Compiler(self._vocab, encoder.spell, encoder.marker_tokens)


def _last_thought(options: Options) -> str:
    """Reasoning that is switched off gets none."""
    return str(options.get("thinking_message", "")) if reasoning_budget(options) else ""


def require_room(prompt: int, needed: int, n_ctx: int) -> None:
    if not prompt:
        raise InvalidArgumentError("the prompt is empty, and the model needs a token to start from")
    if needed > n_ctx:
        message = (
            f"a prompt of {prompt} tokens and what follows it need {needed}, and n_ctx is {n_ctx}"
        )
        raise ContextFullError(message, needed, n_ctx)
