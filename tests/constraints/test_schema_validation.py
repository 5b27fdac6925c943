"""Keywords that masking cannot enforce: the looser grammar, and validation of the result."""

import enum
import json
import pickle

import jsonschema
import pytest

from llama_cffi import Sampling
from llama_cffi.constraints import JsonSchema
from llama_cffi.constraints.schema_patterns import enumerate_matches
from llama_cffi.errors import GrammarError, OutputError
from llama_cffi.sampling import Chain
from tests.constraints.helpers import CLOSING_DELIMITER_BIAS, accepts_text, start_constraint

BOOLEAN, DIGIT = {"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 3}
FLAGS = {"type": "object", "properties": {"a": BOOLEAN, "b": BOOLEAN}}
DIGITS = {"type": "array", "items": DIGIT, "maxItems": 3}
SHAPE = {
    "type": "object",
    "properties": {"kind": {"enum": ["dot", "disc"]}, "radius": DIGIT},
    "required": ["kind"],
    "if": {"properties": {"kind": {"const": "disc"}}},
    "then": {"required": ["radius"]},
    "else": {"not": {"required": ["radius"]}},
}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}

# (schema, a valid value, an invalid value that the grammar also rejects)
MASKED_CASES = [
    (SHAPE, {"kind": "disc", "radius": 1}, {"kind": "disc"}),
    (SHAPE, {"kind": "dot"}, {"kind": "dot", "radius": 1}),
    (FLAGS | {"dependentRequired": {"a": ["b"]}}, {"a": True, "b": True}, {"a": True}),
    (DRAFT_4 | FLAGS | {"dependencies": {"b": ["a"]}}, {"a": True, "b": True}, {"b": True}),
    (FLAGS | {"dependentSchemas": {"a": False}}, {"b": True}, {"a": True}),
    (FLAGS | {"not": {"required": ["a", "b"]}}, {"b": True}, {"a": True, "b": True}),
    ({"enum": [1, 2, None], "not": {"anyOf": [{"const": 1}, {"type": "null"}]}}, 2, 1),
    ({"anyOf": [{"not": {}}, BOOLEAN]}, True, None),
    (
        {"type": "object", "propertyNames": {"enum": ["x"]}, "additionalProperties": DIGIT},
        {"x": 1},
        {"y": 1},
    ),
    ({"type": "object", "propertyNames": {"pattern": "^x+$"}}, {"xx": 1}, {"y": 1}),
    ({"type": "array", "items": BOOLEAN, "uniqueItems": True}, [True, False], [True] * 3),
    (DIGITS | {"contains": {"minimum": 1}}, [1], []),
]
# (schema, a valid value, an invalid value that only validation rejects)
VALIDATED_CASES = [
    (DIGITS | {"uniqueItems": True}, [1, 2], [1, 1]),
    (DIGITS | {"contains": {"minimum": 1}}, [0, 1], [0]),
    (DIGIT | {"not": {"multipleOf": 3}}, 1, 3),
    (DIGIT | {"oneOf": [{"maximum": 1}, {"minimum": 1}]}, 2, 1),
    (DIGIT | {"if": {"minimum": 2}, "then": {"const": 3}}, 1, 2),
    (
        FLAGS | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "maxProperties": 2},
        {"a": True},
        {"a": True, "b": True},
    ),
    (FLAGS | {"minProperties": 1}, {"b": True}, {}),
    (FLAGS | {"maxProperties": 1}, {"b": True}, {"a": True, "b": True}),
    (FLAGS | {"propertyNames": {"not": {"const": "a"}}}, {"b": True}, {"a": True}),
    ({"allOf": [FLAGS, FLAGS], "unevaluatedProperties": False}, {"a": True}, {"c": 1}),
    ({"patternProperties": {"^a": DIGIT, "b$": {"minimum": 2}}}, {"ab": 2}, {"ab": 1}),
    ({"type": "string", "pattern": r"^(?!a(b))[ab]{2}\b$"}, "ba", "ab"),
    ({"type": "string", "pattern": r"^([ab])\1$"}, "aa", "ab"),
    (DRAFT_4 | DIGIT | {"exclusiveMaximum": True, "not": {"enum": [1]}}, 2, 1),
]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "is_masked"),
    [*((*case, True) for case in MASKED_CASES), *((*case, False) for case in VALIDATED_CASES)],
)
def test_only_the_valid_value_is_parsed(tokenizer, schema, valid, invalid, is_masked):
    constraint = start_constraint(JsonSchema(schema), tokenizer)
    assert accepts_text(constraint, json.dumps(valid))
    assert accepts_text(constraint, json.dumps(invalid)) != is_masked
    parse = pickle.loads(pickle.dumps(constraint.parse))
    assert parse(json.dumps(valid)) == valid
    with pytest.raises(OutputError, match=r"violates the schema: at \$"):
        parse(json.dumps(invalid))


@pytest.mark.parametrize("schema", [case[0] for case in MASKED_CASES + VALIDATED_CASES])
def test_every_returned_value_validates(model, schema):
    for seed in range(3):
        sampling = Sampling(seed=seed, temperature=2, logit_bias=CLOSING_DELIMITER_BIAS)
        try:
            completion = model.generate("a", sampling, schema=schema, max_tokens=30)
        except OutputError as error:
            with pytest.raises(jsonschema.ValidationError):
                jsonschema.validate(json.loads(error.text), schema)
        else:
            if completion.finish_reason == "stop":
                jsonschema.validate(json.loads(completion.text), schema)


def test_a_schema_in_a_custom_chain_raises_at_the_end_token(model):
    constraint = JsonSchema({"const": [1, 1], "uniqueItems": True})
    with pytest.raises(OutputError, match="non-unique") as caught:
        model.generate("a", Chain(constraint))
    assert caught.value.text == "[1, 1]"
    assert model.generate("a", Chain(JsonSchema({"const": [1], "uniqueItems": True}))).text == "[1]"


def test_conditions_on_listed_keys_allow_no_unlisted_keys(tokenizer):
    closed = start_constraint(JsonSchema(SHAPE), tokenizer)
    assert not accepts_text(closed, '{"kind": "dot", "unlisted": 1}')
    opened = start_constraint(JsonSchema(FLAGS | {"dependentRequired": {"a": ["c"]}}), tokenizer)
    assert accepts_text(opened, '{"a": true, "c": 1}')


def test_many_conditions_are_left_to_validation(tokenizer):
    keys = [f"key{index}" for index in range(40)]
    schema = {
        "properties": dict.fromkeys(keys, BOOLEAN),
        "dependentRequired": {key: [keys[0]] for key in keys},
    }
    constraint = start_constraint(JsonSchema(schema), tokenizer)
    assert accepts_text(constraint, '{"key0": true, "key39": true}')
    with pytest.raises(OutputError, match="'key0' is a dependency of 'key39'"):
        constraint.parse('{"key39": true}')


def test_an_unknown_format_is_an_annotation(model):
    schema = {"type": "string", "format": "css-color", "enum": ["red"]}
    assert model.generate("a", schema=schema).parsed == "red"


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"ab": DIGIT}, "patternProperties": {"^ab$": {"minimum": 3}}},
        {"required": ["ab"], "patternProperties": {"^ab$": {"const": 3}}},
        {"properties": {"ab": DIGIT, "c": False}, "patternProperties": {"^(ab|c)$": {"const": 3}}},
        {"allOf": [{"properties": {"ab": DIGIT}}], "patternProperties": {"^a[b]$": {"const": 3}}},
    ],
)
def test_a_pattern_that_matches_only_listed_keys_ends_the_object(model, schema):
    schema = schema | {"type": "object", "required": ["ab"], "additionalProperties": False}
    prefers_commas = Sampling(seed=0, logit_bias={model.encode("a,")[-1]: 100})
    assert model.generate("a", prefers_commas, schema=schema, max_tokens=30).parsed == {"ab": 3}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("^a$|^b[0-1]?$", ["a", "b", "b0", "b1"]),
        (r"^\d$", list("0123456789")),
        *((pattern, None) for pattern in ("^a", "a$", "^a+$", "^.$", "^a$b$", "(?i)^a$")),
        *((pattern, None) for pattern in ("^[a-z]{3}$", "^[[:alpha:]]$", "^[^a]$", "^(a")),
    ],
)
def test_enumerate_matches(pattern, expected):
    assert enumerate_matches(pattern, 100) == expected


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@pytest.mark.parametrize(
    ("output_type", "text", "expected", "invalid_text"),
    [
        (set[Colour], '["blue", "red"]', {Colour.RED, Colour.BLUE}, '["red", "red"]'),
        (frozenset[int], "[3]", frozenset({3}), "[3, 3]"),
        (dict[Colour, int], '{"blue": 1}', {Colour.BLUE: 1}, '{"green": 1}'),
    ],
)
def test_sets_and_enum_keys(tokenizer, output_type, text, expected, invalid_text):
    constraint = start_constraint(JsonSchema(output_type), tokenizer)
    assert accepts_text(constraint, text)
    assert constraint.parse(text) == expected
    with pytest.raises(OutputError):
        constraint.parse(invalid_text)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"not": {}}, "at #: the subschema cannot be enforced: Unsatisfiable"),
        ({"uniqueItems": "yes"}, r"not valid JSON Schema: at \$.uniqueItems"),
        ({"not": {"items": {"$ref": "other.json"}}}, "only JSON pointers"),
        ({"contains": {"$ref": "#/missing"}}, "does not exist"),
        ({"if": 1, "then": [], "dependencies": {"a": 1}}, "expected an object"),
    ],
)
def test_a_bad_schema_is_rejected_before_generation(schema, message):
    with pytest.raises(GrammarError, match=message):
        JsonSchema(schema)
