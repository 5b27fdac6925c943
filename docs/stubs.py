"""Formats the package's public interface as stubs, parsing its source without importing it."""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from textwrap import indent
from typing import Any

import griffe
from griffe import Attribute, Class, Function, Object, ParameterKind, TypeAlias, TypeParameterKind

PACKAGE = "llama_cffi"
_LINE_WIDTH = 100
_SHOWN_DUNDERS = ("__call__", "__len__", "__enter__", "__next__", "__aenter__", "__anext__")
_SHOWN_DECORATORS = ("dataclass", "classmethod", "staticmethod", "contextmanager")

# Internal names that have no leading underscore because other modules of the package use them.
# A member is also omitted if it overrides one of them, or has one in its signature.
_INTERNAL_PATH = re.compile(
    r"llama_cffi\._native\.(?!system\.|.*Pointer$)"
    r"|llama_cffi\.(engine|kv_cache)\.(?!\w+\.(GenerateOptions|Prompt|SamplingArgument)\b)"
    r"|.*\.(NativeSampler|TokenHistorySampler|ChatOutputProcessor|PieceCache|(File|Disk)Content)\b"
    r"|.*\.(handle|Lora\.model|(legacy_)?fingerprint|content_hash)$"
)


class _AllAttributes(griffe.Extension):
    """Adds the attributes that griffe misses: those assigned by unpacking or outside `__init__`."""

    def on_class_members(self, *, node: object, cls: Class, **others: Any) -> None:
        assert isinstance(node, ast.AST)
        for child in ast.walk(node):
            match child:
                case ast.Attribute(ast.Name("self"), name, ast.Store()) if name not in cls.members:
                    cls[name] = Attribute(name, lineno=child.lineno, endlineno=child.lineno)


@cache
def load_package() -> Object:
    package = griffe.load(
        PACKAGE,
        search_paths=[Path(__file__).parents[1]],
        extensions=griffe.load_extensions(_AllAttributes()),
        allow_inspection=False,
    )
    return _resolve_import(package)


def get_exports(module_name: str) -> dict[str, Object]:
    package = load_package()
    if module_name == PACKAGE:  # its `__all__` is computed at run time
        members = {**package.members, **package["errors"].members}
        names = [
            name
            for name, member in members.items()
            if _is_in_package(member) and not member.is_module and not name.startswith("_")
        ]
    else:
        module = package[module_name.removeprefix(f"{PACKAGE}.")]
        members, names = module.members, list(map(str, module.exports))
    return {name: _resolve_import(members[name]) for name in names}


def list_referenced_types(item: Object, listed_paths: set[str]) -> list[Object]:
    """Return the package's classes and type aliases that appear in the stub of `item`."""
    parts = list_members(item, listed_paths) if isinstance(item, Class) else [item]
    types = {each.path: each for part in parts for each in _iterate_signature_types(part)}
    if isinstance(item, Class) and (base := _find_listed_base(item, listed_paths)):
        types[base.path] = base
    return [each for each in types.values() if each is not item and each.name != "Pointer"]


def list_members(owner: Class, listed_paths: set[str]) -> list[Object]:
    """Return the public members, with the inherited ones that no base in `listed_paths` shows."""
    members: dict[str, Object] = {}
    hidden = {"__init__"} if "dataclass" in owner.labels else set()  # it would repeat the fields
    for cls in [*reversed(owner.mro()), owner]:
        for name, member in cls.members.items():
            if _INTERNAL_PATH.match(member.path) and not any(name in b.members for b in cls.mro()):
                hidden.add(name)
            members[name] = _resolve_import(member)
    if base := _find_listed_base(owner, listed_paths):
        for name, inherited in base.all_members.items():
            is_undocumented = name != "__init__" and not members[name].docstring
            if is_undocumented or members[name] is _resolve_import(inherited):
                hidden.add(name)
    return [member for name, member in members.items() if name not in hidden and _is_public(member)]


def format_stub(item: Object, listed_paths: set[str]) -> str:
    if isinstance(item, Function):
        return _format_signature(item, _LINE_WIDTH)
    if isinstance(item, Attribute):
        return _format_attribute(item)
    if isinstance(item, TypeAlias):
        return f"type {_format_generic_name(item)} = {item.value}"
    assert isinstance(item, Class)
    return _format_class(item, listed_paths)


def _format_class(cls: Class, listed_paths: set[str]) -> str:
    base = _find_listed_base(cls, listed_paths)
    bases = [base.name] if base else [str(each) for each in cls.bases if _is_external(each)]
    bases += [f"{keyword}={value}" for keyword, value in cls.keywords.items()]
    base_list = f"({', '.join(bases)})" if bases else ""
    header = f"{_format_decorators(cls)}class {_format_generic_name(cls)}{base_list}:"

    members = sorted(list_members(cls, listed_paths), key=lambda member: member.name != "__init__")
    attributes = [member for member in members if isinstance(member, Attribute)]
    fields = [_format_field(each) for each in attributes if "property" not in each.labels]
    properties = [_format_field(each) for each in attributes if "property" in each.labels]
    if properties and "dataclass" in cls.labels:
        properties.insert(0, "# Properties")
    methods = [_format_method(member) for member in members if isinstance(member, Function)]
    body = "\n\n".join(filter(None, ["\n".join(fields), "\n".join(properties), *methods]))
    return f"{header}\n{indent(body, '    ')}" if body else f"{header} ..."


def _format_method(method: Function) -> str:
    signature = _format_signature(method, _LINE_WIDTH - 4)
    if not method.docstring:
        return signature
    text = method.docstring.value
    quoted = f'"""{text}\n"""' if "\n" in text else f'"""{text}"""'
    return f"{signature.removesuffix(' ...')}\n{indent(quoted, '    ')}"


def _format_field(attribute: Attribute) -> str:
    """Return the declaration with its docstring, or else its trailing comment, as a comment."""
    line = _format_attribute(attribute)
    trailing = re.search(r"  # (?!type:|noqa)(.*)", attribute.lines[-1])
    comment = attribute.docstring.value if attribute.docstring else trailing and trailing[1]
    if not comment:
        return line
    inline = f"{line}  # {comment}"
    fits_inline = len(inline) <= _LINE_WIDTH - 4 and "\n" not in comment
    return inline if fits_inline else f"{indent(comment, '# ')}\n{line}"


def _format_attribute(attribute: Attribute) -> str:
    line = attribute.name + (f": {attribute.annotation}" if attribute.annotation else "")
    if attribute.value is None or attribute.lines[0].lstrip().startswith("self."):
        return line
    default = _format_default(attribute.value)
    return f"{line} = {default}" if default else line


def _format_default(value: str | griffe.Expr) -> str | None:
    """Return the default's source, with a dataclass `field` or a constant replaced by its value."""
    if isinstance(value, griffe.ExprCall) and value.canonical_path == "dataclasses.field":
        keywords = {x.name: x.value for x in value.arguments if isinstance(x, griffe.ExprKeyword)}
        if "default_factory" in keywords:
            return f"{keywords['default_factory']}()"
        return str(keywords["default"]) if "default" in keywords else None
    if isinstance(value, griffe.ExprName | griffe.ExprAttribute):
        path = value.canonical_path
        if path.startswith(PACKAGE) and path.rpartition(".")[2].isupper():
            if ".lib." in path:
                return "..."
            return str(load_package().modules_collection[path].value)
    return str(value)


def _format_signature(function: Function, line_width: int) -> str:
    parameters = list(_format_parameters(function))
    keyword = "async def" if "async" in function.labels else "def"
    prefix = f"{keyword} {_format_generic_name(function)}("
    suffix = f") -> {function.returns}: ..."
    parameter_list = ", ".join(parameters)
    if len(parameter_list) > line_width - 4:
        parameter_list = "\n" + "".join(f"    {parameter},\n" for parameter in parameters)
    elif len(prefix + parameter_list + suffix) > line_width:
        parameter_list = f"\n    {parameter_list}\n"
    return _format_decorators(function) + prefix + parameter_list + suffix


def _format_parameters(function: Function) -> Iterator[str]:
    kinds = [parameter.kind for parameter in function.parameters]
    stars = {ParameterKind.var_positional: "*", ParameterKind.var_keyword: "**"}
    for parameter, previous_kind, next_kind in zip(
        function.parameters, [None, *kinds], [*kinds[1:], None], strict=False
    ):
        kind, default = parameter.kind, parameter.default
        if kind is ParameterKind.keyword_only and previous_kind not in (kind, *stars):
            yield "*"
        star = stars.get(kind, "") if kind else ""
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        assignment = f" = {_format_default(default)}" if default and not star else ""
        yield star + parameter.name + annotation + assignment
        if kind is ParameterKind.positional_only and next_kind is not kind:
            yield "/"


def _format_generic_name(item: Class | Function | TypeAlias) -> str:
    """Return the name with its type parameters, as in `name[T: Bound]`."""
    stars = {TypeParameterKind.type_var_tuple: "*", TypeParameterKind.param_spec: "**"}
    parameters = [
        stars.get(parameter.kind, "")
        + parameter.name
        + (f": {parameter.annotation}" if parameter.annotation else "")
        + (f" = {parameter.default}" if parameter.default else "")
        for parameter in item.type_parameters
    ]
    return f"{item.name}[{', '.join(parameters)}]" if parameters else item.name


def _format_decorators(item: Class | Function) -> str:
    shown = [each for each in item.decorators if each.callable_path.endswith(_SHOWN_DECORATORS)]
    return "".join(f"@{decorator.value}\n" for decorator in shown)


def _iterate_signature_types(item: Object) -> Iterator[Object]:
    expressions: list[object] = [parameter.annotation for parameter in item.type_parameters]
    if isinstance(item, Function):
        expressions += [*(parameter.annotation for parameter in item.parameters), item.returns]
    elif isinstance(item, Attribute):
        expressions.append(item.annotation)
    elif isinstance(item, TypeAlias):
        expressions.append(item.value)
    for expression in expressions:
        for name in expression.iterate(flat=True) if isinstance(expression, griffe.Expr) else ():
            path = name.canonical_path if isinstance(name, griffe.ExprName) else ""
            # The path of a type parameter is `owner[T]`, and it has no entry of its own.
            if path.startswith(PACKAGE) and "[" not in path:
                yield _resolve_import(load_package().modules_collection[path])


def _find_listed_base(cls: Class, listed_paths: set[str]) -> Class | None:
    return next((base for base in cls.mro() if base.path in listed_paths), None)


def _is_public(member: Object) -> bool:
    if member.name.startswith("_") and member.name not in ("__init__", *_SHOWN_DUNDERS):
        return False
    return not any(_INTERNAL_PATH.match(each.path) for each in _iterate_signature_types(member))


def _is_external(base: str | griffe.Expr) -> bool:
    return isinstance(base, griffe.Expr) and not base.canonical_path.startswith(PACKAGE)


def _is_in_package(member: Object | griffe.Alias) -> bool:
    path = member.target_path if isinstance(member, griffe.Alias) else member.path
    return path.startswith(f"{PACKAGE}.") and "*" not in path


def _resolve_import(item: Object | griffe.Alias) -> Object:
    return item.final_target if isinstance(item, griffe.Alias) else item
