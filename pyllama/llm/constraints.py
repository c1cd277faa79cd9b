"""Builds a reply's one constraint, around its reasoning: a form for the answer, or tool calls."""

from collections.abc import Callable, Mapping

from pyllama.chat.calls.retyping import Misread
from pyllama.chat.markup import Markup
from pyllama.chat.renderer import Renderer
from pyllama.chat.tools import Tool
from pyllama.core.text.grammar import GrammarState
from pyllama.core.text.template import Inputs, Rendering
from pyllama.errors import InvalidArgumentError
from pyllama.llm.options import Form
from pyllama.runtime.constraints.answer import Answer
from pyllama.runtime.constraints.base import Constraint, Gbnf, Led, OneOf
from pyllama.runtime.constraints.reasoning import Budgeted, Frame, Framed
from pyllama.runtime.constraints.triggers import Triggered

Convert = Callable[[str], object]


def of_answer(form: Form, renderer: Renderer) -> tuple[Constraint, Convert] | tuple[None, None]:
    """With what turns the text into its value."""
    if form.grammar_triggers and form.grammar is None:
        raise InvalidArgumentError("grammar_triggers needs a grammar")
    if len(form.constraints) > 1:
        raise InvalidArgumentError(f"{' and '.join(form.constraints)} cannot be used together")
    if form.confidence and (form.grammar_triggers or not form.constraints):
        raise InvalidArgumentError(
            "confidence needs a schema, or another form for the whole answer"
        )
    if not form.constraints:
        return None, None
    (constraint, convert), vocab = _of_form(form, renderer), renderer.model.vocab
    if triggers := form.grammar_triggers:
        return Triggered(constraint, triggers, vocab, renderer.tokenizer.spell), convert
    return Answer(constraint, vocab, is_weighed=form.confidence), convert


def _of_form(form: Form, renderer: Renderer) -> tuple[Constraint, Convert]:
    if form.grammar is not None:
        return Gbnf(GrammarState(renderer.model.vocab, form.grammar)), str

    from pyllama.runtime.constraints import guidance  # slow to import

    if form.regex is not None:
        return renderer.compiler.start("regex", guidance.regex_grammar(form.regex)), str
    if form.choices is not None:
        return renderer.compiler.start("choices", guidance.choices_grammar(form.choices)), str

    from pyllama.chat.schemas.schema import schema_of

    schema = schema_of("schema", form.schema)
    text = guidance.schema_grammar(schema.for_grammar)
    return renderer.compiler.start("schema", text, schema.document), schema.load


def around_reasoning(
    inner: Constraint | None, frame: Frame, budget: int | None, renderer: Renderer
) -> Constraint:
    """The budget binds the reasoning, and `inner` the rest."""
    kind = Budgeted if inner is None or isinstance(inner, Triggered) else Framed
    return kind(inner or Constraint(), frame, renderer.model.vocab, budget)


def with_calls(
    answer: Constraint | None,
    tools: Mapping[str, Tool],
    inputs: Inputs,
    syntax: Rendering,
    markup: Markup,
    budget: int | None,
    renderer: Renderer,
) -> tuple[Constraint, Misread]:
    """The model calls, or else it answers: freely, or in the form given."""
    if isinstance(answer, Triggered):
        raise InvalidArgumentError("grammar_triggers cannot be used with tools")
    is_required = inputs.tool_choice == "required"
    waits = answer is None and not is_required
    reply, misread = renderer.call_compiler.start(tools, inputs, syntax, markup, waits=waits)
    if answer and not is_required:
        reply = OneOf(reply, Led(markup.lead_to_answer(), answer))
    return around_reasoning(reply, markup.frame(to_answer=False), budget, renderer), misread
