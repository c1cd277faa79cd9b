"""Each keyword of JSON Schema 2020-12 is enforced or refused, as the manual's table says."""

import json

import jsonschema
import pytest
from support import EXACT, TESTS
from tiny_models import tiny_model

import pyllama as pl

FLAG, DIGIT = {"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 9}
WORD = {"type": "string", "maxLength": 4}
LIST = {"type": "array", "items": DIGIT, "maxItems": 3}
RECORD = {"type": "object", "properties": {"a": FLAG, "b": FLAG}, "additionalProperties": False}
MAP = {"type": "object", "patternProperties": {"^[ab]$": FLAG}, "additionalProperties": False}

KEYWORDS = {
    "type": {"type": ["boolean", "null"]},
    "enum": {"enum": [1, "two", [3]]},
    "const": {"const": {"a": [1]}},
    "minimum": {**DIGIT, "minimum": 8},
    "maximum": {**DIGIT, "maximum": 1},
    "exclusiveMinimum": {**DIGIT, "exclusiveMinimum": 7},
    "exclusiveMaximum": {**DIGIT, "exclusiveMaximum": 2},
    "multipleOf": {**DIGIT, "multipleOf": 4},
    "minLength": {**WORD, "minLength": 4},
    "maxLength": {**WORD, "maxLength": 1},
    "pattern": {**WORD, "pattern": "^[a-c]+[0-9]$"},
    "format": {"type": "string", "format": "ipv4"},
    "items": LIST,
    "prefixItems": {**LIST, "prefixItems": [FLAG], "minItems": 1},
    "minItems": {**LIST, "minItems": 3},
    "maxItems": {**LIST, "maxItems": 1},
    "uniqueItems": {**LIST, "uniqueItems": True},
    "contains": {**LIST, "contains": {"const": 1}},
    "minContains": {**LIST, "contains": DIGIT, "minContains": 2},
    "maxContains": {**LIST, "contains": DIGIT, "maxContains": 1},
    "unevaluatedItems": {"type": "array", "prefixItems": [FLAG], "unevaluatedItems": False},
    "properties": RECORD,
    "required": {**RECORD, "required": ["b"]},
    "additionalProperties": {**RECORD, "properties": {}},
    "patternProperties": {**MAP, "maxProperties": 2},
    "minProperties": {**MAP, "minProperties": 1, "maxProperties": 1},
    "maxProperties": {**MAP, "maxProperties": 1},
    "propertyNames": {**RECORD, "propertyNames": {"const": "a"}},
    "dependentRequired": {**RECORD, "dependentRequired": {"a": ["b"]}},
    "dependentSchemas": {**RECORD, "dependentSchemas": {"a": {"required": ["b"]}}},
    "unevaluatedProperties": {"type": "object", "unevaluatedProperties": False},
    "allOf": {"allOf": [DIGIT, {"minimum": 8}]},
    "anyOf": {"anyOf": [FLAG, DIGIT]},
    "oneOf": {"oneOf": [FLAG, DIGIT]},
    "not": {**DIGIT, "not": {"const": 1}},
    "if": {**DIGIT, "if": {"minimum": 5}, "then": {"const": 9}},
    "then": {**DIGIT, "if": True, "then": {"const": 9}},
    "else": {**DIGIT, "if": False, "else": {"const": 9}},
    "$ref": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
    "$defs": {"$defs": {"x": FLAG}, "$ref": "#/$defs/x"},
    "$anchor": {"$defs": {"x": {**FLAG, "$anchor": "x"}}, "$ref": "#x"},
    "$id": {"$defs": {"x": {**FLAG, "$id": "urn:x"}}, "$ref": "urn:x"},
    "$dynamicRef": {"$defs": {"x": {**FLAG, "$dynamicAnchor": "x"}}, "$dynamicRef": "#x"},
}
ANNOTATIONS = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "$comment": "x",
    "title": "x",
    "description": "x",
    "default": True,
    "examples": [True],
    "deprecated": True,
    "readOnly": True,
    "writeOnly": True,
    "contentEncoding": "base64",
    "contentMediaType": "text/plain",
}


@pytest.fixture(scope="module")
def llm():
    with pl.LLM(tiny_model("llama"), **EXACT) as llm:
        yield llm


def documented(keyword):
    rows = (TESTS.parent / "docs/guides/constraints.md").read_text("utf-8").splitlines()
    (row,) = (row for row in rows if row.startswith("|") and f"`{keyword}`" in row.split("|")[2])
    return row.split("|")[1].strip()


@pytest.mark.parametrize("keyword", [*KEYWORDS, *ANNOTATIONS])
def test_keyword(llm, keyword):
    schema = KEYWORDS.get(keyword) or {**FLAG, keyword: ANNOTATIONS[keyword]}
    options = {"schema": schema, "temperature": 9, "top_k": 200, "max_tokens": 200}
    try:
        streams = [llm.stream_complete("Hi", seed=seed, **options) for seed in range(12)]
    except pl.InvalidArgumentError:
        assert documented(keyword) == "Refused"
        return
    for stream in streams:
        jsonschema.validate(
            json.loads(stream.result().text), schema, format_checker=jsonschema.FormatChecker()
        )
    assert documented(keyword) == (
        "Enforced" if keyword in KEYWORDS else "Allowed, and no constraint"
    )


def test_alternatives_that_may_overlap_are_refused(llm):
    with pytest.raises(pl.InvalidArgumentError, match="oneOf"):
        llm.complete("Hi", schema={"oneOf": [DIGIT, {**DIGIT, "minimum": 5}]})
