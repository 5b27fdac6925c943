"""Field defaults that can be told apart from equal values that a caller passed.

The mark is the value's type, so it survives `dataclasses.replace`, copying and pickling, each of
which rebuilds an instance from all of its fields.
"""

from typing import Any


class DefaultValue:
    """Base class of the marked types. Each behaves as its built-in base type."""


class DefaultInt(DefaultValue, int):
    pass


class DefaultFloat(DefaultValue, float):
    pass


class DefaultTuple(DefaultValue, tuple[Any, ...]):
    pass


class DefaultDict(DefaultValue, dict[Any, Any]):
    pass


_MARKED_TYPES: dict[type, type] = {int: DefaultInt, float: DefaultFloat, tuple: DefaultTuple}


def mark_defaults[T](cls: type[T]) -> type[T]:
    """Convert the int, float and tuple field defaults of `cls`. Apply it before `dataclass`."""
    for name, value in list(vars(cls).items()):
        if not name.startswith("_") and (marked_type := _MARKED_TYPES.get(type(value))):
            setattr(cls, name, marked_type(value))
    return cls
