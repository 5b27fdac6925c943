"""Named prompt templates with `$name` placeholders."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import NamedTuple

from llama_cffi import checks
from llama_cffi.atomic_files import write_atomically
from llama_cffi.errors import ArgumentError, TemplateError

type TemplateSource = Mapping[str, str] | str | os.PathLike[str]

MAX_FILE_BYTES = 2**24


class Filled(NamedTuple):
    text: str
    substituted: bool  # whether at least one placeholder was replaced


class TemplateStore:
    def __init__(self, source: TemplateSource | None, model_name: str | None) -> None:
        self.model_name = model_name
        self.templates: dict[str, str] = {}
        self.template_file: Path | None = None
        if isinstance(source, str | os.PathLike):
            self.template_file = checks.require_path("template", source)
            source = _read_templates(self.template_file)
        if not isinstance(source, Mapping | None):
            raise checks.make_type_error("template", "a dict or a JSON file's path", source)
        for name, template in (source or {}).items():
            self.add_template(name, template)

    def get_template(self, template_name: str | None = None) -> str | None:
        """Return the named template, else the model's default template, else None."""
        defaults = [f"{self.model_name}.default.{suffix}" for suffix in ("context", "nocontext")]
        names = [template_name, *(defaults if self.model_name else ())]
        return next((self.templates[name] for name in names if name in self.templates), None)

    def add_template(self, template_name: str, template: str) -> None:
        """Add a template, replacing any with the same name."""
        checks.encode_c_string("template_name", template_name)
        checks.encode_c_string(f"template {template_name!r}", template)
        self.templates[template_name] = template

    def write_templates(self, template_file: str | os.PathLike[str] | None = None) -> None:
        """Save the templates as JSON, by default to the file that they were loaded from."""
        path = self.template_file
        if template_file is not None:
            path = checks.require_path("template_file", template_file)
        if path is None:
            raise ArgumentError("template_file is required: no template file was loaded")
        text = json.dumps(self.templates, ensure_ascii=False, indent=2) + "\n"
        try:
            write_atomically(path, [text.encode()])
        except OSError as error:
            raise TemplateError(f"cannot write {path}: {error.strerror}") from error

    def fill_template(self, template_name: str | None = None, **variables: object) -> Filled:
        """Substitute `variables` into the named template. Every placeholder needs a value."""
        template = self.get_template(template_name)
        if template is None:
            available = ", ".join(self.templates) or "none"
            raise TemplateError(f"unknown template_name {template_name!r}; available: {available}")
        for name in list_placeholders(template):
            if name not in variables:
                raise TemplateError(
                    f"no value for the placeholder ${name}; write $$ for a literal $"
                )
        return self.fill_context(template, **variables)

    def fill_context(self, context: str, /, **variables: object) -> Filled:
        """Substitute `variables` into any text, leaving unknown placeholders unchanged."""
        if not isinstance(context, str):
            raise checks.make_type_error("context", "a string", context)
        substituted = not variables.keys().isdisjoint(list_placeholders(context))
        return Filled(Template(context).safe_substitute(variables), substituted)


def list_placeholders(template: str) -> list[str]:
    # Template.get_identifiers takes quadratic time.
    names = (match["named"] or match["braced"] for match in Template.pattern.finditer(template))
    return list(filter(None, names))


def _read_templates(path: Path) -> dict[str, str]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"the file is larger than {MAX_FILE_BYTES >> 20} MiB")
        templates = json.loads(data, object_pairs_hook=_reject_duplicate_keys)
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or error
        raise TemplateError(f"cannot read templates from {path}: {reason}") from error
    if not isinstance(templates, dict):
        raise TemplateError(f"{path} must contain a JSON object that maps names to templates")
    return templates


def _reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members: dict[str, object] = {}
    for name, value in pairs:
        if members.setdefault(name, value) != value:
            raise ValueError(f"duplicate key {name!r}")
    return members
