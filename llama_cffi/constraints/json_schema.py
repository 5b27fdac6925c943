"""The constraint for JSON Schemas, and for Python types through Pydantic."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NewType, TypeAliasType, get_origin

from llama_cffi import checks
from llama_cffi.constraints.base import Constraint, Matcher, check_source_size
from llama_cffi.constraints.merging import SchemaNode
from llama_cffi.constraints.tokenizer_info import TokenizerInfo
from llama_cffi.errors import GrammarError, OutputError
from llama_cffi.platforms.threads import lazy_import_lock

if TYPE_CHECKING:
    from llama_cffi.constraints.schema_validation import SchemaValidator

type Schema = Mapping[str, Any] | str | type | object  # also annotations, such as list[int]

MAX_DEPTH = 100
_DEPTH_ERROR = f"the schema is nested more than {MAX_DEPTH} levels deep"


class JsonSchema(Constraint):
    """Constrains the output to one line of JSON that is valid under `schema`.

    What masking cannot enforce is validated at the end token, which raises OutputError.
    """

    _kind = "schema"
    _output = b""  # recorded only if `_validates_at_end`

    def __init__(self, schema: Schema) -> None:
        is_type = isinstance(schema, type | TypeAliasType | NewType) or bool(get_origin(schema))
        self._output_type = schema if is_type else None
        if is_type:
            text = _serialize_type_schema(schema)
        elif isinstance(schema, Mapping):
            text = _serialize_schema(dict(schema))
        elif isinstance(schema, str):
            text = schema
        else:
            raise checks.make_type_error("schema", "a dict, JSON text or a type", schema)
        check_source_size(self._kind, len(text))
        self.schema_text = text
        self._grammar, validator = _compile_schema_text(text)
        self._parser = JsonOutputParser(self._output_type, text if validator else None)
        self._validates_at_end = validator is not None

    @property
    def parse(self) -> Callable[[str], object]:
        """`parse(text)` returns the JSON value, or an instance of the schema's type."""
        return self._parser

    def detach_validation(self) -> Callable[[str], object] | None:
        self._validates_at_end = False
        # A type can reject what its JSON Schema accepts, as a Decimal or a custom validator does.
        needs_validation = self._parser.schema_text or self._output_type is not None
        return self._parser if needs_validation else None

    def accept(self, token: int) -> None:
        super().accept(token)
        if not self._validates_at_end:
            return
        if token in self._tokenizer_info.end_tokens:
            self._parser(self._output.decode())
        else:
            self._output += self._tokenizer_info.pieces[token]

    def accept_text(self, data: bytes) -> None:
        super().accept_text(data)
        if self._validates_at_end:
            self._output += data

    def reset(self) -> None:
        super().reset()
        self._output = b""

    def _compile_matcher(self, tokenizer_info: TokenizerInfo) -> Matcher:
        from llama_cffi.constraints.guidance import GuidanceMatcher

        return tokenizer_info.get_or_create(GuidanceMatcher, self._grammar)


@dataclass(frozen=True)
class JsonOutputParser:
    """The picklable callable that a result uses to compute `parsed`."""

    output_type: object  # None for a JSON Schema
    schema_text: str | None  # None if the grammar enforces the whole schema

    def __call__(self, text: str) -> object:
        try:
            value = parse_finite_json(text)
            validator = load_schema_validator(self.schema_text) if self.schema_text else None
            if not (validator and (reason := validator.get_validation_error(value))):
                return value if self.output_type is None else self._parse_instance(text)
        except (ValueError, RecursionError) as error:
            reason = " ".join(str(error).split())
            raise OutputError(f"the output cannot be parsed: {reason}", text) from error
        raise OutputError(f"the output violates the schema: {reason}", text)

    def _parse_instance(self, text: str) -> object:
        if hasattr(self.output_type, "model_validate_json"):
            return self.output_type.model_validate_json(text)
        return _create_type_adapter(self.output_type).validate_json(text)


@lru_cache(256)
def load_schema_validator(schema_text: str) -> SchemaValidator:
    """Return the validator for the JSON text of a schema. Raise GrammarError if it is invalid."""
    with lazy_import_lock:
        from llama_cffi.constraints.schema_validation import SchemaValidator

    return SchemaValidator(schema_text)


def parse_finite_json(text: str) -> Any:
    """Return `json.loads(text)`, but raise ValueError for NaN and for a float that overflows."""

    def parse_finite_float(literal: str) -> float:
        if not math.isfinite(number := float(literal)):
            raise ValueError(f"{literal[:40]} is beyond the range of a float")
        return number

    return json.loads(text, parse_float=parse_finite_float, parse_constant=parse_finite_float)


def _create_type_adapter(output_type: Any) -> Any:
    try:
        with lazy_import_lock:
            from pydantic import TypeAdapter
    except ImportError as error:
        raise GrammarError(f"schema={output_type!r} requires the pydantic package") from error
    return TypeAdapter(output_type)


def _serialize_type_schema(output_type: Any) -> str:
    try:
        if isinstance(output_type, type):
            return _serialize_class_schema(output_type)
        # Not cached: an annotation can be unhashable, and equal unions can differ in order.
        return _serialize_schema(_create_type_adapter(output_type).json_schema())
    except (TypeError, RuntimeError, NameError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        name = getattr(output_type, "__name__", output_type)
        raise GrammarError(f"{name} has no JSON Schema: {reason}") from error


@lru_cache(32)
def _serialize_class_schema(output_class: Any) -> str:
    if hasattr(output_class, "model_json_schema"):  # a model can override it
        return _serialize_schema(output_class.model_json_schema())
    return _serialize_schema(_create_type_adapter(output_class).json_schema())


def _serialize_schema(schema: SchemaNode) -> str:
    _check_depth_and_size(schema)
    try:
        return json.dumps(schema, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise GrammarError(f"the schema is not JSON: {error}") from None


def _check_depth_and_size(schema: object) -> None:
    """Check the limits breadth-first, which also bounds cycles and exponential sharing."""
    level, element_count = [schema], 0
    for _ in range(MAX_DEPTH):
        containers = [value for value in level if isinstance(value, dict | list | tuple)]
        element_count += sum(map(len, containers))
        check_source_size("schema", element_count)  # each serializes to at least one byte
        level = [
            value
            for container in containers
            for value in (container.values() if isinstance(container, dict) else container)
        ]
        if not level:
            return
    raise GrammarError(_DEPTH_ERROR)


@lru_cache(32)
def _compile_schema_text(text: str) -> tuple[str, SchemaValidator | None]:
    """Return the grammar, and a validator unless the grammar enforces the whole schema."""
    with lazy_import_lock:
        from llama_cffi.constraints.schema_compiler import compile_schema

    try:
        document = json.loads(text)
    except ValueError as error:
        raise GrammarError(f"the schema is not JSON: {error}") from None
    except RecursionError:
        raise GrammarError(_DEPTH_ERROR) from None
    _check_depth_and_size(document)
    grammar, is_loosened = compile_schema(document)
    return grammar, load_schema_validator(text) if is_loosened else None
