"""Derives the grammar and the parser of tool calls from llama.cpp's, for relaxed schemas.

llama.cpp's grammars fix the order of arguments, and outside JSON they leave most values free.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llama_cffi.chat.format_fixes import fix_tool_format
from llama_cffi.chat.gbnf_rules import (
    RuleSet,
    format_alternatives,
    format_any_order,
    format_literal,
)
from llama_cffi.chat.gemma_grammar import GemmaArgumentGrammar
from llama_cffi.chat.schema_relaxation import Schema, get_object_variants, relax_parameters
from llama_cffi.chat.template import AnnotatedText, ParsedReply, ReplyParser, TemplateOutput
from llama_cffi.chat.tool_definitions import Tools, replace_parameters
from llama_cffi.chat.tool_values import INTEGER_RULE, enumerate_values
from llama_cffi.chat.undeclared_arguments import (
    NAME_DELIMITERS,
    PLACEHOLDER_NAME,
    UndeclaredArgumentParser,
    declare_arguments,
)

type Render = Callable[[list[Schema]], TemplateOutput]  # for one schema per tool

_RULE = re.compile(r"(?m)^([\w-]+) ::= (.*)$")
_JSON_OBJECT = re.compile(r'"\{" space ((?:[\w ()|?*-]|",")+) space "\}"')
_JSON_MEMBER = re.compile(r'(?:("\\".*\\"") space|[\w-]+) ":" space [\w-]+')
_TAG_ARGUMENT = r"(?:tool-\d+-arg|ling3-arg-\d+)-\d+"
_TAG_ARGUMENTS = rf"(\({_TAG_ARGUMENT}(?: \| {_TAG_ARGUMENT})*\)|{_TAG_ARGUMENT})"
_TAG_ARGUMENT_LOOP = re.compile(rf"(?:\((space ))?{_TAG_ARGUMENTS}(?(1)\))\*")
_HAS_TAGS = re.compile(r"(?m)-arg-\d+ ::=|-arg-string|param(?:eter)? name=|<arg_key>")
_QWEN_TAG = '">\\n") xml-arg-string'  # the only tag format that parses null as null
_MINIMAX_TAG = "]<]minimax[>["
_PLACEHOLDER = re.compile(rf"{PLACEHOLDER_NAME}(\d+)x")
_FIRST_PLACEHOLDER = 918_273_645_000_000
_PROBE_SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}


def build_tool_format(
    tools: Tools, render_tools: Callable[[Tools], TemplateOutput]
) -> TemplateOutput:
    """Return the output whose grammar and parser cover the calls of `tools`."""

    def render(schemas: list[Schema]) -> TemplateOutput:
        pairs = zip(tools, schemas, strict=True)
        return render_tools([replace_parameters(tool, schema) for tool, schema in pairs])

    schemas = [relax_parameters(tool["function"]["parameters"]) for tool in tools]
    probe_grammar, rules = render([_PROBE_SCHEMA] * len(tools)).grammar, RuleSet()
    if "gemma4-string ::=" in probe_grammar:
        output = _build_gemma_format(schemas, render, rules)
    elif "python-or-json-value ::=" in probe_grammar:
        output = _build_python_format(schemas, render)
    elif _HAS_TAGS.search(probe_grammar):
        output = _build_tag_format(schemas, render, rules, parses_null=_QWEN_TAG in probe_grammar)
    else:
        output = render(schemas)
    if not output.grammar:
        return output
    grammar = _allow_any_json_order(output.grammar) + rules.format_rules()
    return fix_tool_format(replace(output, grammar=grammar))


def _allow_any_json_order(grammar: str) -> str:
    """Rewrite the object rules of llama.cpp's JSON Schema converter."""
    bodies = dict(_RULE.findall(grammar))

    def rewrite_rule(rule: re.Match[str]) -> str:
        if not (match := _JSON_OBJECT.fullmatch(rule[2])):
            return rule[0]
        names = dict.fromkeys(re.findall(r"[\w-]+", match[1]))
        members = {name: _JSON_MEMBER.fullmatch(bodies.get(name, "")) for name in names}
        declared = [name for name, member in members.items() if member and member[1]]
        if not declared:
            return rule[0]
        additional = [name for name, member in members.items() if member and not member[1]]
        required = re.findall(r"[\w-]+", match[1].partition("(")[0])
        body = format_any_order(declared, required, '"," space', additional)
        return f'{rule[1]} ::= "{{" space {body} space "}}"'

    return _RULE.sub(rewrite_rule, grammar)


def _build_gemma_format(schemas: list[Schema], render: Render, rules: RuleSet) -> TemplateOutput:
    output = render([{"type": "object"}] * len(schemas))  # its parser accepts any order
    bodies = dict(_RULE.findall(output.grammar))
    quote = bodies["gemma4-string"].split()[0]
    for index, schema in enumerate(schemas):
        arguments = GemmaArgumentGrammar(schema, quote, rules).convert_schema(schema)
        bodies[f"tool-{index}"] = bodies[f"tool-{index}"].removesuffix("gemma4-dict") + arguments
    return replace(
        output, grammar=_RULE.sub(lambda m: f"{m[1]} ::= {bodies[m[1]]}", output.grammar)
    )


def _build_python_format(schemas: list[Schema], render: Render) -> TemplateOutput:
    merged_schemas = list(map(_merge_variants, schemas))
    scalar_rules = {"integer": INTEGER_RULE, "number": "json-number"}

    def restrict_values(tool_rule: re.Match[str]) -> str:
        value_rules = {}
        for name, schema in merged_schemas[int(tool_rule[1])]["properties"].items():
            values = enumerate_values(schema)
            texts = [text for v in values for text in (json.dumps(v, ensure_ascii=False), repr(v))]
            rule = format_alternatives(map(format_literal, texts)) if values else None
            value_rules[format_literal(name)] = rule or scalar_rules.get(schema.get("type"))
        return re.sub(
            r"""(\(("[^"]*") "="\) )(python-or-json-value|\("\\"" .*? "'"\))""",
            lambda argument: argument[1] + (value_rules.get(argument[2]) or argument[3]),
            tool_rule[0],
        )

    output = render(merged_schemas)
    grammar = re.sub(r"(?m)^tool-(\d+) ::= .*", restrict_values, output.grammar)
    return replace(output, grammar=grammar)


def _build_tag_format(
    schemas: list[Schema], render: Render, rules: RuleSet, *, parses_null: bool
) -> TemplateOutput:
    """llama.cpp accepts optional arguments in any order, so it is told that all are optional."""
    merged_schemas = list(map(_merge_variants, schemas))
    parser_schemas: list[Schema] = [schema | {"required": []} for schema in merged_schemas]
    open_schemas = _declare_placeholders(parser_schemas)
    grammar = _render_with_string_enums(open_schemas, render, parses_null=parses_null)
    if not _TAG_ARGUMENT_LOOP.search(grammar):  # this format has no rule per argument
        parser_schemas, open_schemas = merged_schemas, _declare_placeholders(merged_schemas)
        grammar = _render_with_string_enums(open_schemas, render, parses_null=parses_null)
    if _MINIMAX_TAG in grammar:  # GBNF cannot repeat an undeclared name in the closing tag
        open_schemas = parser_schemas
        grammar = _render_with_string_enums(open_schemas, render, parses_null=parses_null)

    def require_arguments(loop: re.Match[str]) -> str:
        rule_names = re.findall(_TAG_ARGUMENT, loop[2])
        tool_index = int(re.findall(r"\d+", rule_names[0])[-2])
        names = open_schemas[tool_index]["properties"]
        members = {n: f"{loop[1] or ''}{rule}" for n, rule in zip(names, rule_names, strict=True)}
        undeclared = [members[n] for n in names.keys() - merged_schemas[tool_index]["properties"]]
        return format_alternatives(
            format_any_order(
                [members[name] for name in variant["properties"]],
                {members[name] for name in variant.get("required", ())},
                separator='""',
                repeatable=undeclared if variant["additionalProperties"] else (),
            )
            for variant in get_object_variants(schemas[tool_index])
        )

    def replace_placeholder(match: re.Match[str]) -> str:
        declared_names = merged_schemas[int(match[1])]["properties"]
        return f'" {rules.add_undeclared_name(declared_names, NAME_DELIMITERS)} "'

    def build_parser(undeclared_names: tuple[str, ...]) -> ReplyParser:
        parser = render([declare_arguments(s, undeclared_names) for s in parser_schemas]).parser
        if "<arg_key>" not in grammar:
            return parser
        # Without a required argument, GLM's parser waits for the call's end.
        ordered_schemas = [declare_arguments(s, undeclared_names) for s in merged_schemas]
        return _StreamingTagParser(render(ordered_schemas).parser, parser)

    grammar = _TAG_ARGUMENT_LOOP.sub(require_arguments, grammar)
    grammar, placeholder_count = _PLACEHOLDER.subn(replace_placeholder, grammar)
    parser = UndeclaredArgumentParser(build_parser) if placeholder_count else build_parser(())
    return replace(render(parser_schemas), grammar=grammar, parser=parser)


def _declare_placeholders(schemas: list[Schema]) -> list[Schema]:
    """Give each schema that allows undeclared arguments one property that represents them all."""
    return [
        declare_arguments(s, [f"{PLACEHOLDER_NAME}{index}x"]) for index, s in enumerate(schemas)
    ]


class _StreamingTagParser:
    """Streams the calls whose required arguments come first, and parses any order at the end."""

    def __init__(self, ordered_parser: ReplyParser, unordered_parser: ReplyParser) -> None:
        self._ordered_parser = ordered_parser
        self._unordered_parser = unordered_parser

    def parse(self, text: AnnotatedText, *, partial: bool) -> ParsedReply | None:
        parser = self._ordered_parser if partial else self._unordered_parser
        return parser.parse(text, partial=partial)


def _merge_variants(schema: Schema) -> Schema:
    """Return one object schema that allows every variant of `schema`."""
    variants = get_object_variants(schema)
    choices: dict[str, list[Schema]] = {}
    for variant in variants:
        for name, value in variant["properties"].items():
            known = choices.setdefault(name, [])
            known += [choice for choice in value.get("anyOf", [value]) if choice not in known]
    additional = [v["additionalProperties"] for v in variants if v["additionalProperties"]]
    return {
        "type": "object",
        "additionalProperties": additional[0] if len(additional) == 1 else bool(additional),
        "properties": {name: c[0] if len(c) == 1 else {"anyOf": c} for name, c in choices.items()},
        "required": [n for n in choices if all(n in v.get("required", ()) for v in variants)],
        "$defs": schema.get("$defs", {}),
    }


def _render_with_string_enums(schemas: list[Schema], render: Render, *, parses_null: bool) -> str:
    """Tag formats constrain only numbers, so render each string enum as a numeric placeholder."""
    enum_rules: dict[str, str] = {}

    def substitute_placeholder(schema: Schema) -> Any:
        values = enumerate_values(schema)
        if not any(isinstance(value, str) for value in values):
            return schema
        texts = [
            v if isinstance(v, str) else json.dumps(v)
            for v in values
            if parses_null or isinstance(v, str)
        ]
        placeholder = _FIRST_PLACEHOLDER + len(enum_rules)
        enum_rules[str(placeholder)] = format_alternatives(map(format_literal, texts))
        return {"const": placeholder}

    substituted = [
        schema
        | {"properties": {n: substitute_placeholder(s) for n, s in schema["properties"].items()}}
        for schema in schemas
    ]
    grammar = render(substituted).grammar
    rule_names = {name for name, body in _RULE.findall(grammar) if body.strip('"') in enum_rules}
    grammar = re.sub(  # DeepSeek's tag declares whether the value is a string
        r'string=\\"false\\">"\) (\S+)',
        lambda match: match[0].replace("false", "true", match[1] in rule_names),
        grammar,
    )
    return re.sub(r'"(\d{15})"', lambda match: enum_rules.get(match[1], match[0]), grammar)
