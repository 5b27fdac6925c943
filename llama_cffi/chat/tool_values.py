"""Lists the values that a relaxed schema allows, for formats whose arguments are not JSON."""

from typing import Any

from llama_cffi.chat.schema_relaxation import Schema

INTEGER_RULE = '("-"? ("0" | [1-9] [0-9]*))'
_MAX_LISTED_INTEGERS = 100


def enumerate_values(schema: Schema) -> list[Any]:
    """Return all values that `schema` allows if they are a small set of scalars, else []."""
    values: list[Any] = []
    for variant in schema.get("anyOf", [schema]):
        match variant:
            case {"enum": list(enum_values)}:
                values += enum_values
            case {"type": "boolean"}:
                values += [True, False]
            case {"type": "null"}:
                values.append(None)
            case {"type": "integer", "minimum": int(low), "maximum": int(high)} if (
                high - low <= _MAX_LISTED_INTEGERS
            ):
                values += range(low, high + 1)
            case _:
                return []
    return [] if any(isinstance(value, dict | list) for value in values) else values
