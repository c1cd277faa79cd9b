"""From an input and its options to a request, and how to read its reply: all the slow work."""

from collections.abc import Collection
from dataclasses import replace

from pyllama._base import checks
from pyllama.chat.calls.retyping import Misread
from pyllama.chat.markup import frame_between
from pyllama.chat.messages import Message, decoded
from pyllama.chat.parsing import Parser
from pyllama.chat.prompt import Prompt, PromptLike, projected
from pyllama.chat.renderer import Renderer
from pyllama.chat.tools import tools_of
from pyllama.errors import ContextFullError, InvalidArgumentError, UnsupportedError
from pyllama.llm import constraints
from pyllama.llm.options import Options
from pyllama.llm.sampling import picker_for
from pyllama.llm.transcript import Reader
from pyllama.runtime.constraints.answer import Answer
from pyllama.runtime.constraints.base import Constraint
from pyllama.runtime.request import Request

_SMALLEST_SHIFT = 4


def completion(given: PromptLike, options: Options, renderer: Renderer) -> tuple[Request, Reader]:
    if (shown := options.presentation).suffix is not None:
        given = renderer.tokenizer.around_a_gap(given, shown.suffix)
    prompt = renderer.tokenized(given, options.handling.media_salt)
    constraint, convert = answer, _ = constraints.of_answer(options.form, renderer)
    markup: Collection[int] = ()
    if shown.thinking_tags:
        text = prompt.text or renderer.model.vocab.decode(prompt.tokens, special=True)
        frame = frame_between(shown.thinking_tags, text, renderer.tokenizer, shown.last_thought)
        constraint = constraints.around_reasoning(answer, frame, shown.reasoning_budget, renderer)
        markup = {*frame.opening, *frame.closing}
    request = _request(prompt, options, renderer, constraint, markup)
    return _completed(request, Reader(convert=convert), answer, options)


def chat(messages: list[Message], options: Options, renderer: Renderer) -> tuple[Request, Reader]:
    shown = options.presentation
    tools, budget = tools_of(shown.tools), shown.reasoning_budget
    inputs = renderer.inputs(decoded(messages), tools, shown, options.form.schema)
    prompt, syntax = renderer.render(inputs, options.handling.media_salt)
    if not inputs.opens_reply:  # what follows is no reply, and has no format
        return completion(prompt, options, renderer)
    uses_tools = bool(inputs.tools) and inputs.tool_choice != "none"
    has_markup = bool(syntax.markup or syntax.reasoning_ends)
    markup = renderer.markup(inputs, syntax, shown.last_thought)
    constraint, convert = answer, _ = constraints.of_answer(options.form, renderer)
    visible = syntax.visible_tokens
    misread: Misread = {}
    if uses_tools:
        parts = (part for text in syntax.markup for part in renderer.tokenizer.split_markup(text))
        visible = visible | {part for part in parts if isinstance(part, int)}
        constraint, misread = constraints.with_calls(
            answer, tools, inputs, syntax, markup, budget, renderer
        )
    elif (constraint and has_markup) or (syntax.reasoning_ends and budget is not None):
        frame = markup.frame(to_answer=True)
        constraint = constraints.around_reasoning(constraint, frame, budget, renderer)

    parser = None
    if uses_tools or (has_markup and shown.split_reasoning):
        parser = Parser(
            syntax, misread, continues=inputs.continues, splits_reasoning=shown.split_reasoning
        )
    request = _request(prompt, options, renderer, constraint, visible, syntax.stops)
    return _completed(request, Reader(parser, tools, convert), answer, options)


def require_room(prompt: int, needed: int, n_ctx: int) -> None:
    if not prompt:
        raise InvalidArgumentError("the prompt is empty, and the model needs a token to start from")
    if needed > n_ctx:
        message = (
            f"a prompt of {prompt} tokens and what follows it need {needed}, and n_ctx is {n_ctx}"
        )
        raise ContextFullError(message, needed, n_ctx)


def _request(
    prompt: Prompt,
    options: Options,
    renderer: Renderer,
    constraint: Constraint | None,
    markup: Collection[int],
    stops: Collection[str] = (),
) -> Request:
    model, traits, limits = renderer.model, renderer.traits, options.limits
    tokens, spans = prompt.tokens, projected(prompt).spans
    if limits.context_shift and (traits.has_encoder or traits.positions < _SMALLEST_SHIFT):
        raise UnsupportedError(
            f"context_shift needs a model with no encoder, and n_ctx of {_SMALLEST_SHIFT} or more"
        )
    needed = 0 if limits.context_shift else len(tokens) + (not traits.has_encoder)
    require_room(len(tokens), needed, traits.positions)
    for count in (len(span.rows) for span in spans if span.at_once):
        if count > traits.n_ubatch:
            message = f"an image's {count} tokens need one step, and n_ubatch is {traits.n_ubatch}"
            raise ContextFullError(message, count, traits.n_ubatch)
    stop_tokens = checks.token_ids("stop_token_ids", limits.stop_token_ids, len(model.vocab))
    banned = model.vocab.end_tokens.difference(stop_tokens) if limits.ignore_eos else frozenset()
    return Request(
        tokens if traits.first_token is None else [traits.first_token],
        cache=options.handling.cache and not traits.has_encoder,
        cache_salt=options.handling.cache_salt,
        spans=spans,
        source=tokens if traits.has_encoder else (),
        limits=replace(limits, stop=(*limits.stop, *stops)),
        picker=picker_for(options.sampling, model.metadata, model.vocab, banned=banned),
        constraint=constraint,
        visible=_visible(options, markup, renderer),
    )


def _visible(options: Options, markup: Collection[int], renderer: Renderer) -> Collection[int]:
    """A grammar reads a control token as its spelling, so the text must too."""
    if (shown := options.form.show_tokens) is True or options.form.grammar is not None:
        return renderer.model.vocab.control_tokens
    return {*markup, *(token for text in shown or () for token in renderer.tokenizer.markup(text))}


def _completed(
    request: Request, reader: Reader, constraint: Constraint | None, options: Options
) -> tuple[Request, Reader]:
    answer = constraint if isinstance(constraint, Answer) else None
    return replace(request, answer=answer), replace(
        reader,
        answer=answer,
        is_json=options.form.schema is not None,
        starts_a_text=bool(request.source) and request.constraint is None,
        validates=options.form.validate,
    )
