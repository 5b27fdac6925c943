"""The values of the `format` keyword, as keywords that llguidance enforces."""

from llama_cffi.constraints.merging import SchemaNode
from llama_cffi.constraints.schema_keywords import MAX_EXACT_INTEGER, build_keyword_error

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DATE = f"({_YEAR}-(02-([01][0-9]|2[0-8])|(0[13-9]|1[0-2])-[0-9]{{2}})|{_LEAP_YEAR}-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
_EMAIL_LOCAL_PART = "[!-?A-~]{1,64}"  # printable ASCII without "@"
_DOMAIN_LABEL = r"[0-9A-Za-z\-\[\]]{1,63}"  # brackets enclose an address literal
_FORMATS: dict[str, SchemaNode] = {
    **{name: {"format": name} for name in ("duration", "ipv4", "ipv6", "uri", "uuid")},
    # llguidance alone omits these length limits of RFC 1035 and RFC 5321.
    "hostname": {"format": "hostname", "maxLength": 253},
    "email": {
        "format": "email",
        "pattern": rf"^{_EMAIL_LOCAL_PART}@({_DOMAIN_LABEL}\.)*{_DOMAIN_LABEL}$",
        "maxLength": 254,
    },
    # llguidance alone allows the year 0, a leap day in any year and a leap second in any minute.
    "date": {"format": "date", "pattern": f"^{_DATE}$"},
    "time": {"format": "time", "pattern": f"^{_TIME}"},
    "date-time": {"format": "date-time", "pattern": f"^{_DATE}T{_TIME}"},
    **{f"uuid{n}": {"format": "uuid", "pattern": f"^.{{14}}{n}.{{4}}[89ab]"} for n in range(1, 9)},
    "int32": {"minimum": -(2**31), "maximum": 2**31 - 1},
    "int64": {"minimum": -MAX_EXACT_INTEGER, "maximum": MAX_EXACT_INTEGER},
}


def add_format(node: SchemaNode, name: object, path: str) -> None:
    """Add the keywords that enforce the format `name` to `node`. An unknown format has none."""
    if not isinstance(name, str):
        raise build_keyword_error(path, "format", "its value must be a string")
    keywords = _FORMATS.get(name, {})
    if name in ("int32", "int64") and node.get("type") != "integer":
        keywords = keywords | {"multipleOf": 1}
    if node.keys().isdisjoint(keywords):
        node |= keywords
    else:
        node["allOf"] = [*node.get("allOf", ()), keywords]
