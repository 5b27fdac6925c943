import datetime
import enum
import json
import pickle
import threading
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

import jsonschema
import pytest
import regex
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pydantic import UUID4, BaseModel, Field, field_validator

from llama_cffi import Sampling
from llama_cffi.constraints import JsonSchema, subprocess_validation
from llama_cffi.errors import ArgumentTypeError, GrammarError, IncompleteOutputError, OutputError
from tests.constraints.helpers import CLOSING_DELIMITER_BIAS, accepts_text, start_constraint
from tests.subprocesses import run_python

NAMES = st.text('ab"\\é\n ', max_size=3)
CONSTANTS = st.none() | st.booleans() | st.integers(-99, 99) | NAMES | st.just([1.5, {"a": None}])


@st.composite
def number_schemas(draw):
    low = draw(st.integers(-1000, 1000) | st.floats(-9, 9).map(lambda x: round(x, 2)))
    lower = draw(st.sampled_from(["minimum", "exclusiveMinimum"]))
    upper = draw(st.sampled_from(["maximum", "exclusiveMaximum"]))
    kind = draw(st.sampled_from(["number", "integer", "multiple"]))
    schema = {"type": kind, lower: low, upper: round(low + draw(st.integers(8, 500)), 2)}
    return schema | ({"type": "integer", "multipleOf": 7} if kind == "multiple" else {})


@st.composite
def object_schemas(draw, values):
    properties = draw(st.dictionaries(NAMES, values, max_size=3))
    required = [key for key in properties if draw(st.booleans())]
    extra = draw(st.fixed_dictionaries({}, optional={"additionalProperties": values}))
    return {"type": "object", "properties": properties, "required": required} | extra


def typed_schemas(kind, **optional):
    return st.fixed_dictionaries({"type": st.just(kind)}, optional=optional)


SCHEMAS = st.recursive(
    st.one_of(
        number_schemas(),
        typed_schemas("string", minLength=st.integers(0, 3), maxLength=st.integers(3, 9)),
        typed_schemas("string", pattern=st.sampled_from([r"^\d{2}$", "^(a|é)b?$", '^["\\\\]'])),
        typed_schemas(["null", "boolean"]),
        st.fixed_dictionaries({"const": CONSTANTS}),
        st.fixed_dictionaries({"enum": st.lists(CONSTANTS, min_size=1, max_size=3)}),
    ),
    lambda children: st.one_of(
        object_schemas(children),
        typed_schemas(
            "array",
            items=children,
            prefixItems=st.lists(children, min_size=1, max_size=2),
            minItems=st.integers(0, 2),
            maxItems=st.integers(2, 3),
        ),
        st.dictionaries(
            st.sampled_from(["anyOf", "oneOf", "allOf"]),
            st.lists(children, min_size=1, max_size=2),
            min_size=1,
            max_size=1,
        ),
    ),
    max_leaves=6,
)


@settings(max_examples=100)
@given(schema=SCHEMAS, seed=st.integers(0, 99))
def test_output_validates(model, schema, seed):
    sampling = Sampling(
        seed=seed, temperature=2, top_k=0, min_p=0, logit_bias=CLOSING_DELIMITER_BIAS
    )
    try:
        completion = model.generate("a", sampling, schema=schema, max_tokens=150)
    except GrammarError:
        assert "oneOf" in str(schema) or "allOf" in str(schema)
        assume(False)
    except OutputError:
        assert "oneOf" in str(schema)
        assume(False)
    assume(completion.finish_reason == "stop")
    jsonschema.validate(completion.parsed, schema)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Colour = Field(description="Of its fur")


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    friend: Pet | None


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


class Home(BaseModel):
    pets: list[Pet] = Field(min_length=1, max_length=2)
    since: datetime.date
    key: UUID4
    position: tuple[bool, Annotated[int, Field(gt=0, lt=9)]]


@pytest.mark.parametrize("seed", range(4))
def test_nested_recursive_and_discriminated_classes(model, seed):
    completion = model.generate("a", Sampling(seed=seed, temperature=3), schema=Home)
    assert isinstance(completion.parsed, Home)


@dataclass
class Order:
    colour: Colour


class Flags(TypedDict):
    urgent: bool


type Orders = Annotated[list[Order], Field(min_length=1, max_length=1)]


@pytest.mark.parametrize(
    ("output_type", "text", "expected"),
    [
        (Order, '{"colour": "red"}', Order(Colour.RED)),
        (list[Order], '[{"colour": "blue"}]', [Order(Colour.BLUE)]),
        (Orders, '[{"colour": "blue"}]', [Order(Colour.BLUE)]),
        (Flags, '{"urgent": true}', {"urgent": True}),
        (Colour, '"blue"', Colour.BLUE),
        (Literal["a", "b"], '"b"', "b"),
        (tuple[int, bool] | None, "[3, false]", (3, False)),
        (datetime.date, '"2024-02-29"', datetime.date(2024, 2, 29)),
    ],
)
def test_python_types_constrain_and_parse_the_output(model, output_type, text, expected):
    constraint = start_constraint(JsonSchema(output_type), model.tokenizer)
    assert accepts_text(constraint, text)
    assert not accepts_text(constraint, '{"colour": "green"}')
    assert pickle.loads(pickle.dumps(constraint.parse))(text) == expected


def test_generate_takes_an_annotation_as_the_schema(model):
    (order,) = model.generate("a", Sampling(seed=0), schema=Orders).parsed
    assert order in (Order(Colour.RED), Order(Colour.BLUE))


def test_real_model_generates_a_pydantic_instance(load, smol_path):
    class Person(BaseModel):
        name: str
        age: int

    prompt = "<|im_start|>user\nAlice is 31 years old. Give this as JSON.<|im_end|>\n"
    completion = load(smol_path, n_ctx=256).generate(
        prompt + "<|im_start|>assistant\n", Sampling(temperature=0), schema=Person, max_tokens=30
    )
    assert completion.parsed == Person(name="Alice", age=31)


def test_parsed_raises_for_truncated_output(model):
    completion = model.generate("a", schema=Home, max_tokens=3)
    with pytest.raises(IncompleteOutputError, match=r"finish_reason.*length") as caught:
        _ = completion.parsed
    assert caught.value.finish_reason == "length"


def test_parsed_raises_for_output_that_a_stop_cut_to_other_valid_json(model):
    completion = model.generate("a", schema={"const": 123}, stop="3")
    assert completion.text == "12"
    with pytest.raises(IncompleteOutputError, match=r"finish_reason.*stop"):
        _ = completion.parsed


def test_json_null_is_parsed_as_none(model):
    assert model.generate("a", schema={"type": "null"}).parsed is None


def test_validator_error_carries_the_output_text():
    class Rejecting(BaseModel):
        a: int

        @field_validator("a")
        @classmethod
        def reject_value(cls, value):
            raise ValueError("value is rejected")

    with pytest.raises(OutputError, match="value is rejected") as caught:
        JsonSchema(Rejecting).parse('{"a": 1}')
    assert caught.value.text == '{"a": 1}'


A_AND_B = [{"type": "object", "properties": {key: {"type": "null"}}} for key in "ab"]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "object", "properties": {}}, {"any": 1}, []),
        *(({"type": "string", "maxLength": n}, "a" * n, "a" * (n + 1)) for n in (1999, 2000)),
        ({"type": "string", "maxLength": 65536}, "a" * 2001, 1),
        ({"type": "string", "pattern": r"\d+"}, "a12b", "ab"),
        ({"type": "integer", "minimum": -3, "maximum": 120}, 120, 121),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, 0.001, 0),
        ({"type": "integer", "maximum": 2**63 - 1}, 2**40, 2**63),
        ({"type": "integer", "format": "int32"}, 2**31 - 1, 2**31),
        ({"type": "string", "format": "date"}, "2024-02-29", "2023-02-29"),
        ({"format": "date-time", "pattern": "^2"}, "2000-01-31T00:00:59Z", "2000-01-31T00:00:60Z"),
        ({"items": [{"const": 1}], "additionalItems": False}, [1], [1, 1]),
        ({"oneOf": [{"type": "null"}, {"type": "string"}]}, None, 1),
        (A_AND_B[0], {"a": None}, {"a": None, "unlisted": 1}),
        ({"allOf": A_AND_B}, {"a": None, "b": None}, {"b": 1}),
        ({"properties": {"not": {"const": 1, "title": "t", "x-y": 1}}}, {"not": 1}, {"not": 2}),
        ('{"type": "array", "items": {"$ref": "#"}}', [[], [[]]], [1]),
    ],
)
def test_keywords_are_enforced(tokenizer, schema, valid, invalid):
    constraint = start_constraint(JsonSchema(schema), tokenizer)
    assert accepts_text(constraint, json.dumps(valid))
    assert not accepts_text(constraint, json.dumps(invalid))


LABEL = "a" * 63


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"format": "hostname"}, f"{LABEL}." * 3 + "a" * 61, f"{LABEL}." * 3 + "a" * 62),
        ({"format": "hostname", "maxLength": 999}, f"{LABEL}.org", f"{LABEL}." * 4 + "org"),
        ({"format": "hostname"}, f"{LABEL}.org", f"a{LABEL}.org"),
        ({"format": "email"}, f"a{LABEL}@b.org", f"aa{LABEL}@b.org"),
        ({"format": "email"}, f"a.b+c@{LABEL}.org", f"a@a{LABEL}.org"),
        ({"format": "email"}, "a@" + f"{LABEL}." * 3 + "a" * 60, "a@" + f"{LABEL}." * 3 + "a" * 61),
        ({"format": "email"}, "a@[10.0.0.1]", "a@[10.0.0.256]"),
        ({"type": "number", "format": "int32"}, -2, 2.5),
        ({"format": "int64"}, 2**53, 0.5),
    ],
    ids=lambda value: str(value)[:30],
)
def test_formats_enforce_their_limits(tokenizer, schema, valid, invalid):
    constraint = start_constraint(JsonSchema(schema), tokenizer)
    assert accepts_text(constraint, json.dumps(valid))
    assert not accepts_text(constraint, json.dumps(invalid))


@pytest.mark.parametrize(
    "pattern", ['[^"]', r"[^\\]", r'[^\n"\\]', r"[\x00-\x1f]", r"\p{Cc}", r'[^]"]', r"\[|[^a]", "."]
)
def test_character_classes_match_escaped_characters_exactly(tokenizer, pattern):
    value = start_constraint(JsonSchema({"pattern": f"^({pattern})$"}), tokenizer)
    key_schema = {"patternProperties": {f"^({pattern})$": {}}, "additionalProperties": False}
    key = start_constraint(JsonSchema(key_schema), tokenizer)
    for character in '"\\\n\ta[]':
        expected = bool(regex.fullmatch(pattern, character))
        assert accepts_text(value, json.dumps(character)) == expected
        assert accepts_text(key, json.dumps({character: 1})) == expected


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"properties": {"a": {"type": "null"}}, "additionalProperties": True}, r'{"\u0061": 1}'),
        ({"allOf": A_AND_B}, r'{"\u0061": 1}'),
        ({"patternProperties": {"^a$": False}}, r'{"\u0061": 1}'),
        ({"required": ["a"], "minProperties": 2}, r'{"a": 1, "\u0061": 1}'),
    ],
)
def test_an_escaped_key_cannot_bypass_its_schema(tokenizer, schema, text):
    constraint = start_constraint(JsonSchema(schema), tokenizer)
    assert not accepts_text(constraint, text)
    assert accepts_text(constraint, text.replace(r"\u0061", "c"))


def test_a_string_can_contain_an_escaped_control_character(tokenizer):
    constraint = start_constraint(JsonSchema({"properties": {"a": {"type": "string"}}}), tokenizer)
    assert accepts_text(constraint, json.dumps({"a": "\x1b"}))


def test_no_decimal_rounds_onto_an_exclusive_bound(tokenizer):
    constraint = start_constraint(JsonSchema({"type": "number", "exclusiveMaximum": 1}), tokenizer)
    assert accepts_text(constraint, "0.999")
    assert not accepts_text(constraint, "0." + "9" * 20)


def test_whitespace_is_fixed(tokenizer):
    constraint = start_constraint(JsonSchema({}), tokenizer)
    assert accepts_text(constraint, '{"a": [1, 2]}')
    assert not any(
        accepts_text(constraint, text) for text in (" 1", "1 ", "[1,2]", "[1,  2]", "{\n}")
    )


@pytest.mark.parametrize(
    "keyword",
    [
        {"$dynamicRef": "#a"},
        {"format": 1},
        {"pattern": "(a"},
        {"multipleOf": 1e-12},
        {"multipleOf": 1_000_003},
        {"pattern": "^(a{1000}){1000}$"},
        {"pattern": r"^(\pL{1000}){1000}$"},
        {"const": "a" * 300_000},
        {"items": [{}], "prefixItems": [{"type": "null"}]},
        {"minLength": -1},
        {"minimum": 2**60},
        {"const": 2**53 + 1},
        {"type": "strin"},
        {"required": True},
        {"$ref": "other.json"},
        {"$ref": "#/$defs/missing"},
        {"x-guidance": {"lenient": True}},
    ],
    ids=lambda keyword: str(keyword)[:60],
)
def test_error_names_the_path_and_the_keyword(keyword):
    schema = {
        "properties": {"a": {"type": "null"}, "b": {"$ref": "#/$defs/b"}, "c": {"type": "null"}},
        "$defs": {"b": {"items": keyword}},
    }
    with pytest.raises(GrammarError) as caught:
        JsonSchema(schema)
    assert str(caught.value).startswith(f"schema at #/$defs/b/items: {next(iter(keyword))!r}")


def test_unbounded_intersections_are_rejected(tokenizer, monkeypatch):
    def build_all_of(keyword, values):
        return {"allOf": [{keyword: value} for value in values]}

    constraint = start_constraint(JsonSchema(build_all_of("pattern", ["^a", "b$"])), tokenizer)
    assert (accepts_text(constraint, '"ab"'), accepts_text(constraint, '"a"')) == (True, False)
    with pytest.raises(GrammarError, match="'multipleOf'"):
        JsonSchema(build_all_of("multipleOf", [101, 103, 107, 109]))
    monkeypatch.setattr(subprocess_validation, "MAX_COMPILE_CPU_SECONDS", 0.1)
    with pytest.raises(GrammarError, match=r"exceeded 0\.1 s of CPU time"):
        JsonSchema(build_all_of("pattern", [f"a{i}b" for i in range(1500)]))


def test_no_number_is_parsed_as_infinity():
    class Measure(BaseModel):
        size: float

    for schema in (Measure, {}):
        with pytest.raises(OutputError, match="1e999 is beyond"):
            JsonSchema(schema).parse('{"size": 1e999}')


def test_malformed_schema_is_rejected(model):
    cyclic = {}
    cyclic["items"] = cyclic
    for schema, message in [
        ('{"type": }', "line 1 column 10"),
        ("[]", "JSON object"),
        ({"const": {1}}, "not JSON"),
        (cyclic, "nested"),
        ("[" * 100_000, "nested"),
        ({"title": "a" * 2**21}, "limit"),
        ({"$ref": "#"}, "cannot be enforced"),
    ]:
        with pytest.raises(GrammarError, match=message):
            model.stream("a", schema=schema)
    with pytest.raises(ArgumentTypeError, match="JSON text or a type"):
        JsonSchema([{"type": "null"}])
    with pytest.raises(GrammarError, match="Thread has no JSON Schema"):
        JsonSchema(threading.Thread)


def test_long_chains_of_references_neither_crash_nor_hang():
    code = """
from llama_cffi.constraints import JsonSchema
from llama_cffi.errors import GrammarError

for length, link in [
    (40, lambda r: {"allOf": [r, r]}),
    (990, lambda r: {"allOf": [{"allOf": [{"allOf": [r]}]}]}),
    (990, lambda r: {"anyOf": [{"anyOf": [r, {"type": "null"}]}, {"type": "boolean"}]}),
]:
    links = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    try:
        JsonSchema({"$ref": "#/$defs/0", "type": "null", "$defs": links | {str(length): {}}})
    except GrammarError:
        print("rejected")
"""
    assert run_python(code).split() == ["rejected"] * 3
