"""Builds a prompt from a question, a context and a message history."""

from collections.abc import Iterable, Mapping

from llama_cffi import checks
from llama_cffi.client.templates import Filled, TemplateStore, list_placeholders
from llama_cffi.errors import ArgumentError, TemplateError

type History = Iterable[Mapping[str, str]]

_MESSAGE_KEYS = ("role", "content")


def format_full_prompt(full_prompt: str | History, other_arguments: Mapping[str, object]) -> str:
    """Return `full_prompt` as text. `other_arguments` would be dropped, so they must be empty."""
    for name, value in other_arguments.items():
        if not _is_empty(value):
            raise ArgumentError(f"{name} cannot be combined with full_prompt")
    if isinstance(full_prompt, str):
        return full_prompt
    return _format_messages("full_prompt", full_prompt)


def build_prompt(
    templates: TemplateStore,
    template_name: str | None,
    question: str | None,
    context: str | None,
    history: History,
    variables: Mapping[str, object],
) -> str:
    """Return the prompt. Raise if it would omit the question, the context or a variable."""
    for name, value in (("question", question), ("context", context)):
        if not isinstance(value, str | None):
            raise checks.make_type_error(name, "a string", value)
    values = {**variables, "question": question or ""}
    if context and template_name is None:
        template, context = context, None
        filled = templates.fill_context(template, **values)
        if not filled.substituted:  # plain text, in which `$$` is not an escape
            filled = Filled(template, False)
    elif template_name is not None or templates.get_template() is not None:
        filled = templates.fill_template(template_name, **values, context=context or "")
        template = templates.get_template(template_name) or ""
    else:
        template, filled = "", Filled("", False)

    placeholders = set(list_placeholders(template))
    if question is None and ("question" in placeholders or not filled.substituted):
        raise ArgumentError("either question or full_prompt is required")
    for name, variable in variables.items():
        if name not in placeholders and not _is_empty(variable):
            raise TemplateError(
                f"{name} is not a parameter of ask_call, and the template has no ${name}"
            )
    if not filled.substituted:
        preamble = filled.text + (context or "") + _format_messages("history", history)
        return f"{preamble}### Instruction:\n\n{question}\n\n### Response:"
    for name, value in (("question", question), ("context", context)):
        if value and name not in placeholders:
            raise TemplateError(f"{name} was given, but the template has no ${name}")
    turns = "".join(f"{role}:{content}\n" for role, content in _parse_messages("history", history))
    return turns + filled.text


def _format_messages(name: str, messages: History) -> str:
    return "".join(f"{role}:\n\n{content}\n\n" for role, content in _parse_messages(name, messages))


def _parse_messages(name: str, messages: History) -> list[tuple[str, str]]:
    items = checks.require_list(name, messages, "dicts with a role and a content")
    for index, message in enumerate(items):
        for key in _MESSAGE_KEYS:
            if not (isinstance(message, Mapping) and isinstance(message.get(key), str)):
                raise ArgumentError(f"{name}[{index}] must be a dict whose {key} is a string")
        for key, value in message.items():
            if key not in _MESSAGE_KEYS and not _is_empty(value):
                raise ArgumentError(
                    f"{name}[{index}] has the key {key!r}; only role and content are supported"
                )
    return [(message["role"], message["content"]) for message in items]


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)
