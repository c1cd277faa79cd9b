"""Builds a reply's one constraint, around its reasoning: a form for the answer, or tool calls."""

import re
from collections.abc import Callable

from pyllama.chat.markup import Markup
from pyllama.chat.renderer import Renderer
from pyllama.core.text.grammar import GrammarState
from pyllama.core.text.template import Inputs, Rendering
from pyllama.errors import InvalidArgumentError, UnsupportedError
from pyllama.llm.options import Form
from pyllama.runtime.constraints.base import Both, Constraint, Gbnf, Lenient, Opening
from pyllama.runtime.constraints.reasoning import Budgeted, Frame, Framed
from pyllama.runtime.constraints.triggers import Triggered

# For Qwen's syntax, upstream repeats this rule even when asked for a single call.
_REPEATED_CALL = re.compile(r"^(tool-calls ::= \(tool-call\?? space\))\+$", re.MULTILINE)
_ANY_OTHER_TOOL = " | tool-undeclared"  # which it allows in LFM2's


def of_answer(
    form: Form, renderer: Renderer
) -> tuple[Constraint, Callable[[str], object]] | tuple[None, None]:
    """With what turns the text into its value."""
    if form.grammar_triggers and form.grammar is None:
        raise InvalidArgumentError("grammar_triggers needs a grammar")
    if len(form.constraints) > 1:
        raise InvalidArgumentError(f"{' and '.join(form.constraints)} cannot be used together")
    if not form.constraints:
        return None, None
    if form.grammar is not None:
        grammar = Gbnf(GrammarState(vocab := renderer.model.vocab, form.grammar))
        if triggers := form.grammar_triggers:
            return Triggered(grammar, triggers, vocab, renderer.tokenizer.spell), str
        return grammar, str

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


def of_calls(
    inputs: Inputs, syntax: Rendering, markup: Markup, budget: int | None, renderer: Renderer
) -> Constraint:
    """Keeps calls to the template's syntax. A lazy grammar waits for one to begin."""
    required, grammar, vocab = inputs.tool_choice == "required", Constraint(), renderer.model.vocab
    is_lazy = bool(syntax.trigger_tokens or syntax.trigger_patterns)
    if text := syntax.grammar.replace(_ANY_OTHER_TOOL, ""):
        if not inputs.parallel_tool_calls:
            text = _REPEATED_CALL.sub(r"\1", text)
        state = GrammarState(vocab, text, "root", syntax.trigger_patterns, syntax.trigger_tokens)
        # Any other describes the whole turn, of which the prompt has written the start.
        for token in () if is_lazy else renderer.tokenizer.markup(syntax.generation_prompt):
            state.accept(token)
        grammar = Lenient(Gbnf(state))
    elif required:
        raise UnsupportedError("this chat template has no grammar to require a call with")

    frame = markup.frame(to_answer=False)
    # Upstream's grammar would let the model talk for as long as it likes before a required call.
    if required and not is_lazy and (opening := markup.call_opening()):
        return Both(Framed(Opening(opening), frame, vocab, budget), grammar)
    if is_lazy:
        return Budgeted(grammar, frame, vocab, budget)
    return Both(Budgeted(Constraint(), frame, vocab, budget), grammar)
