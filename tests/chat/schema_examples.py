"""Generates schemas in the styles of Pydantic and Zod, each with a valid value."""

NAMES = ["id", "type", "items", "name", "start", "count", "description", "b", "a"]


def generate_parameters(generator):
    """Return an object schema, and valid arguments in a random order."""
    definitions = {}
    schema, value = _generate_object(generator, definitions, depth=0)
    return schema | {"$defs": definitions}, value


def _generate_object(generator, definitions, depth):
    names = generator.sample(NAMES, generator.randint(1, 7 - 3 * depth))
    pairs = {name: _generate_value(generator, definitions, depth + 1) for name in names}
    required = [name for name in names if generator.random() < 0.5]
    present = [name for name in names if name in required or generator.random() < 0.7]
    generator.shuffle(present)
    properties = {name: schema for name, (schema, _) in pairs.items()}
    schema = {"type": "object", "properties": properties, "required": required}
    schema |= generator.choice([{}, {"additionalProperties": False}])
    return schema, {name: pairs[name][1] for name in present}


def _generate_value(generator, definitions, depth):
    kind = generator.choice(["object", "list", "tuple", "nullable", "ref", "record"] + [""] * 5)
    if not kind or depth > 2:
        return generator.choice(_SCALARS)
    if kind == "object":
        return _generate_object(generator, definitions, depth)
    schema, value = _generate_value(generator, definitions, depth + 1)
    name = f"Model{len(definitions)}"
    definitions |= {name: schema} if kind == "ref" else {}
    return {
        "list": ({"type": "array", "items": schema, "minItems": 1}, [value, value]),
        "tuple": ({"type": "array", "prefixItems": [schema], "items": False}, [value]),
        "nullable": ({"anyOf": [schema, {"type": "null"}], "default": None}, value),
        "ref": ({"$ref": f"#/$defs/{name}", "description": "A field."}, value),
        "record": ({"type": "object", "additionalProperties": schema}, {"key": value}),
    }[kind]


_SCALARS = [
    ({"type": "string", "minLength": 1}, "some text"),
    ({"type": "string", "format": "date"}, "2024-02-29"),
    ({"type": "string", "pattern": r"^\w+-\d$"}, "a-1"),
    ({"type": ["string", "null"]}, "text"),
    ({"type": "string", "enum": ["x", "xy"]}, "xy"),
    ({"const": "fixed"}, "fixed"),
    ({"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}, -12),
    ({"type": "integer", "exclusiveMinimum": 0}, 7),
    ({"type": "number"}, 1.5),
    ({"type": "boolean"}, False),
]
