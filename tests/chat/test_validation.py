"""A schema's check is right, and ends."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyllama.chat.schemas import validation
from pyllama.chat.schemas.schema import Schema

TRAP, BAIT = "^(a+)+$", "a" * 27 + "b"  # `re` needs seconds, and twice as long for each more
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def problem(schema, value):
    try:
        Schema("schema", schema).load(json.dumps(value))
    except ValueError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        ({"pattern": TRAP}, BAIT, "does not match"),
        ({"propertyNames": {"pattern": TRAP}}, {BAIT: 1}, "does not match"),
        (
            {"patternProperties": {TRAP: {}}, "additionalProperties": False},
            {BAIT: 1},
            "not allowed",
        ),
        ({"patternProperties": {TRAP: {}}, "unevaluatedProperties": False}, {BAIT: 1}, "cannot be"),
        ({"items": {"$schema": DRAFT_7, "pattern": TRAP}}, [BAIT], "does not match"),
        ({"$ref": "#/default", "default": {"$schema": DRAFT_7, "pattern": TRAP}}, BAIT, "does not"),
        ({"not": {"pattern": "^(a|a)+$"}}, BAIT, "backtracks too much"),
    ],
)
def test_no_pattern_is_run_by_re(schema, value, cause, monkeypatch):
    for module in (jsonschema._keywords, jsonschema._utils):
        search = module.re.search
        monkeypatch.setattr(
            module.re, "search", lambda p, s, run=search: pytest.fail(p) if s == BAIT else run(p, s)
        )
    assert cause in problem(schema, value)


@pytest.mark.parametrize("keyword", ["const", "enum"])
def test_a_literal_may_name_a_dialect(keyword):
    literal = {"$schema": DRAFT_7, "inner": [{"$schema": "other"}]}
    schema = {keyword: [literal] if keyword == "enum" else literal}
    assert problem(schema, literal) == ""
    assert DRAFT_7 in problem(schema, {"inner": [{}]})


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^(?!\.)\S+@", "a@b", ".a@b"),
        (r"^\p{Lu}", "Łódź", "łódź"),
        (r"^\d$", "3", "٣"),
        (r"^[\W]$", "é", "_"),
        (r"^[\D]$", "٣", "3"),
        (r"^[^\W_]+$", "a1", "é"),
        (r"^\s$", "\ufeff", "a"),
        (r"[\u{41}-\x{5A}]", "Q", "q"),
        (r"\cJ", "\n", "J"),
        ("^a{e}$", "a{e}", "b"),
        (r"^a{2}\b", "aaé", "aaa"),
        (r"^\\d$", r"\d", "1"),
    ],
)
def test_patterns_are_ecmascripts(pattern, good, bad):
    assert problem({"pattern": pattern}, good) == ""
    assert "does not match" in problem({"pattern": pattern}, bad)


@pytest.mark.parametrize(("keyword", "value"), [("allOf", None), ("anyOf", 1)])
def test_references_that_multiply_are_given_up(keyword, value, monkeypatch):
    links = {f"d{i}": {keyword: [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(40)}
    schema = Schema("schema", {"$defs": links | {"d40": {"type": "null"}}, "$ref": "#/$defs/d0"})
    monkeypatch.setattr(validation, "MAX_SECONDS", 0.02)
    with pytest.raises(ValueError, match=r"cannot be checked.*0\.02 s"):
        schema.load(json.dumps(value))


PATTERNS = st.sampled_from(["^a", "b$", "a.", "^$"])
WORDS = st.text("ab", max_size=2)
RULES = st.booleans() | st.fixed_dictionaries({"pattern": PATTERNS})
OBJECTS = {
    "properties": st.dictionaries(WORDS, RULES, max_size=2),
    "patternProperties": st.dictionaries(PATTERNS, RULES, max_size=2),
    "additionalProperties": RULES,
}


@settings(max_examples=60)
@given(st.fixed_dictionaries({}, optional=OBJECTS), st.dictionaries(WORDS, WORDS | st.none()))
def test_our_keywords_agree_with_jsonschemas(schema, value):
    assert (not problem(schema, value)) == jsonschema.Draft202012Validator(schema).is_valid(value)
