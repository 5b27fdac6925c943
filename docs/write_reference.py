"""Writes reference.md: `python -m docs.write_reference`."""

import inspect
from collections.abc import Iterator
from pathlib import Path

import click
from griffe import Class, Object

from docs import stubs
from llama_cffi.cli import main as command_group

PAGE = Path(__file__).with_name("reference.md")

# The public modules, each with the page that documents it.
MODULES = {
    "llama_cffi": "generation.md",
    "llama_cffi.sampling": "samplers.md",
    "llama_cffi.constraints": "structured-output.md",
    "llama_cffi.tokenizer": "tokenizer.md",
    "llama_cffi.testing": "tokenizer.md#testing-a-tokenizer",
    "llama_cffi.embeddings": "embeddings.md",
    "llama_cffi.sources": "models.md",
    "llama_cffi.server": "server.md",
    "llama_cffi.client": "client.md",
    "llama_cffi.ray": "scaling.md",
}
_OTHER_TYPES_TITLE = "Options and other types"
_MIN_SHARED_OPTIONS = 6  # with fewer, a command repeats the options instead of linking to them
_HEADER = """\
# API reference

<!-- Written by `make reference` from the source. Edit the docstrings, not this page. -->
<!-- fmt:off -->

Every public name, as the source declares it. `llama_cffi.native` has only `ffi` and `lib`, which
are [the C API](low-level.md#the-c-api)."""


def render_page() -> str:
    sections = _collect_sections()
    items = [item for section in sections.values() for item in section]
    errors = [item for item in items if _is_error(item)]
    listed_paths = {item.path for item in items}
    anchors = [_get_anchor(item.name) for item in items]
    if duplicates := {anchor for anchor in anchors if anchors.count(anchor) > 1}:
        raise SystemExit(f"two headings have the same anchor: {sorted(duplicates)}")

    parts = [_HEADER, _render_index(sections)]
    for title, section in sections.items():
        parts.append(f"## {title}")
        if title in MODULES:
            description = stubs.load_package().modules_collection[title].docstring.value
            parts.append(f"{description} See [the manual]({MODULES[title]}).")
        else:
            parts.append(
                "These types appear in the signatures above. The manual gives the defaults."
            )
        parts += [_render_entry(item, listed_paths) for item in section if item not in errors]
    section_titles = {item.path: title for title, section in sections.items() for item in section}
    parts += ["## Errors", "\n".join(_render_error_tree(errors, section_titles, None))]
    parts += ["## Commands", *_render_commands()]
    return "\n\n".join(parts) + "\n"


def _collect_sections() -> dict[str, list[Object]]:
    """Return the items by section title, each under the first module that exports it."""
    sections: dict[str, list[Object]] = {}
    seen: dict[str, Object] = {}
    for module in MODULES:
        sections[module] = [x for x in stubs.get_exports(module).values() if x.path not in seen]
        seen |= {item.path: item for item in sections[module]}
    sections[_OTHER_TYPES_TITLE] = []
    unvisited = list(seen.values())
    while unvisited:
        for item in stubs.list_referenced_types(unvisited.pop(), set(seen)):
            if item.path not in seen:
                seen[item.path] = item
                sections[_OTHER_TYPES_TITLE].append(item)
                unvisited.append(item)
    return {title: sorted(items, key=lambda x: x.name.lower()) for title, items in sections.items()}


def _render_index(sections: dict[str, list[Object]]) -> str:
    rows = [
        (
            _render_link(title),
            ", ".join(_render_link(item.name) for item in items if not _is_error(item)),
        )
        for title, items in sections.items()
    ]
    commands = (f"[{name}](#llama-cffi-{name})" for name in sorted(command_group.commands))
    rows += [(_render_link("Errors"), "`LlamaError` and its subclasses")]
    rows += [(_render_link("Commands"), ", ".join(commands))]
    return _render_table(("Section", "Names"), rows)


def _render_entry(item: Object, listed_paths: set[str]) -> str:
    parts = [f"### {item.name}"]
    if item.docstring:
        parts.append(item.docstring.value)
    parts.append(f"```pyi\n{stubs.format_stub(item, listed_paths)}\n```")
    if names := sorted(each.name for each in stubs.list_referenced_types(item, listed_paths)):
        parts.append(f"See {', '.join(map(_render_link, names))}.")
    return "\n\n".join(parts)


def _is_error(item: Object) -> bool:
    return isinstance(item, Class) and "LlamaError" in [each.name for each in [item, *item.mro()]]


def _render_error_tree(
    errors: list[Object], section_titles: dict[str, str], base: Class | None
) -> Iterator[str]:
    for error in errors:
        assert isinstance(error, Class)
        if next(iter(error.mro()), None) is not base:
            continue
        module = section_titles[error.path]
        line = f"- `{error.name if module == stubs.PACKAGE else f'{module}.{error.name}'}`"
        if other_bases := [f"`{name}`" for name in error.bases if base and str(name) != base.name]:
            line += f" (also {', '.join(other_bases)})"
        description = error.docstring.value.split() if error.docstring else []
        if fields := [
            f"`{x.name}`" for x in stubs.list_members(error, set(section_titles)) if x.is_attribute
        ]:
            description.append(f"Attributes: {', '.join(fields)}.")
        yield f"{line}: {' '.join(description)}" if description else line
        yield from (f"  {below}" for below in _render_error_tree(errors, section_titles, error))


def _render_commands() -> Iterator[str]:
    """Yield the sections of the commands. One that extends another lists only its extra options."""
    commands = dict(sorted(command_group.commands.items()))
    options = {name: list(_list_options(command)) for name, command in commands.items()}
    names_by_option_count = sorted(commands, key=lambda name: len(options[name]))
    for name, command in commands.items():
        usage = " ".join(command.collect_usage_pieces(click.Context(command)))
        yield f"### llama-cffi {name}"
        yield f"`llama-cffi {name} {usage}`"
        yield command.short_help or inspect.cleandoc(command.help or "").replace("\b\n", "")
        rows = options[name]
        for other in names_by_option_count[: names_by_option_count.index(name)]:
            if len(options[other]) >= _MIN_SHARED_OPTIONS and set(options[other]) <= set(rows):
                rows = [row for row in rows if row not in options[other]]
                link = f"[{other}](#llama-cffi-{other})"
                yield f"It takes the options of {link}{', and these:' if rows else '.'}"
                break
        if rows:
            yield _render_table(("Option", "Description"), rows)


def _list_options(command: click.Command) -> Iterator[tuple[str, str]]:
    context = click.Context(command)
    for parameter in command.params:
        if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
            yield f"`{record[0]}`", " ".join(record[1].split())


def _render_table(header: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in [header, *rows]]
    return "\n".join([f"| {lines[0]} |", "|---|---|", *(f"| {line} |" for line in lines[1:])])


def _render_link(heading: str) -> str:
    return f"[{heading}](#{_get_anchor(heading)})"


def _get_anchor(heading: str) -> str:
    return heading.lower().replace(".", "").replace(" ", "-")


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8", newline="\n")
