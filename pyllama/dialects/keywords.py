"""From a request's fields to the library's keywords."""

from typing import Any

from pyllama._base import checks
from pyllama.dialects.errors import invalid
from pyllama.dialects.fields import (
    ChatRequest,
    GenerationRequest,
    Json,
    PassedOn,
    ResponseFormat,
    ToolDefinition,
)

_BIAS = checks.Number(-100, 100)
_THINKING = {"none": False, "minimal": 128, "low": 1024, "medium": 8192}  # the rest have no limit


def generation_options(request: GenerationRequest, tenant: str) -> Json:
    given = request.model_fields_set & PassedOn.model_fields.keys()
    # No reply shows a value or a call's error, and a stranger's schema can make each check slow.
    options: Json = {"validate": False} | {name: getattr(request, name) for name in given}
    if request.seed is not None:
        options["seed"] = request.seed % 2**64
    if tenant or request.cache_salt is not None:
        options["cache_salt"] = f"{tenant}:{request.cache_salt or ''}"
    if request.logit_bias:
        options["logit_bias"] = {
            _token(key): _BIAS(f"logit_bias[{key}]", bias)
            for key, bias in request.logit_bias.items()
        }
    if request.response_format and request.response_format.type != "text":
        options["schema"] = _schema(request.response_format)
    return options


def chat_options(request: ChatRequest, tenant: str) -> Json:
    options = (
        generation_options(request, tenant) | _tool_options(request) | _template_options(request)
    )
    if request.max_completion_tokens is not None:
        options["max_tokens"] = request.max_completion_tokens
    if request.logprobs:
        options["logprobs"] = request.top_logprobs
    elif request.top_logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    if "schema" in options and options.get("tool_choice") == "required":
        del options["schema"]  # it binds the text, and the answer will be a call
        options.pop("confidence", None)
    return options


def _token(key: str) -> int:
    if not (key.isdecimal() and len(key) <= 10):
        raise invalid("logit_bias", f"has the key {key[:40]!r}, and its keys must be token ids")
    return int(key)


def _schema(form: ResponseFormat) -> Json:
    if form.type == "json_object":
        return {"type": "object"}
    if form.json_schema is None or form.json_schema.document is None:
        raise invalid("response_format.json_schema.schema", "is missing")
    _require_local_references("response_format", form.json_schema.document)
    about = {"description": form.json_schema.description} if form.json_schema.description else {}
    return {**about, **form.json_schema.document}


def _require_local_references(param: str, schema: Any) -> None:
    if isinstance(schema, dict):
        for target in (schema.get("$ref"), schema.get("$dynamicRef")):
            if isinstance(target, str) and not target.startswith("#"):
                raise invalid(param, f"has a $ref to {target!r}, and this server fetches nothing")
        schema = list(schema.values())
    for inner in schema if isinstance(schema, list) else ():
        _require_local_references(param, inner)


def _tool_options(request: ChatRequest) -> Json:
    tools, choice, is_parallel = request.tools, request.tool_choice, request.parallel_tool_calls
    if isinstance(choice, ToolDefinition):
        tools, choice, is_parallel = _only(tools, [choice]), "required", False
    elif not isinstance(choice, str):
        tools, choice = _only(tools, choice.allowed_tools.tools), choice.allowed_tools.mode
    if not tools and choice != "required":
        return {}
    for tool in tools:
        _require_local_references("tools", tool.function.parameters)
    return {
        "tools": [dict(tool.function) for tool in tools],
        "tool_choice": choice,
        # True only permits them, so it is no error on a template that cannot show them.
        "parallel_tool_calls": None if is_parallel else False,
    }


def _only(tools: list[ToolDefinition], chosen: list[ToolDefinition]) -> list[ToolDefinition]:
    names = {tool.function.name for tool in chosen}
    for name in names - {tool.function.name for tool in tools}:
        raise invalid("tool_choice", f"names {name!r}, which is not among the tools")
    return [tool for tool in tools if tool.function.name in names]


def _template_options(request: ChatRequest) -> Json:
    effort, variables = request.reasoning_effort, request.chat_template_kwargs
    if effort not in (None, "none"):
        variables = {"reasoning_effort": effort, **variables}
    return {
        "thinking": _THINKING.get(effort or "") if request.thinking is None else request.thinking,
        "template_variables": variables or None,
        "show_schema": request.show_schema,
        "continue_final_message": request.continue_final_message,
    }
