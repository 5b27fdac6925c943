"""Update the pinned llama.cpp commit and the declarations that derive from it."""

import difflib
import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import cffi
from pycparser.c_parser import ParseError  # type: ignore[import-untyped]

from build_support import PIN_FILE, BuildError, cdef, git, print_status
from build_support.source import PIN, find_missing_path, find_source
from llama_cffi.atomic_files import replace_atomically

_PIN_TEMPLATE = """\
# The llama.cpp commit that is built, unpatched. build_llama.py extracts it into this directory.
commit = "{commit}"
repository = {repository}
"""
# Captures the name of a constant, tagged type, function pointer, function or typedef.
_DECLARED_NAME = re.compile(
    r"#define (\w+)|((?:struct|enum|union) \w+)(?: \{|;)|\(\*(\w+)\)|(\w+)\((?!\*)|(\w+);\Z"
)


def bump_pin(commitish: str, repository: str) -> None:
    """Rewrite pin.toml and _cdef.h and print the API changes. A failure changes neither file."""
    if not git.is_url(repository):
        repository = str(Path(repository).expanduser().resolve())
    commit = git.resolve_commit(repository, commitish)
    tree = git.fetch_commit_tree(repository, commit, "Check the repository.")
    if missing := find_missing_path(tree):
        raise BuildError(f"Commit {commit[:9]} has no {missing}, which the build requires.")
    old, new = cdef.CDEF.read_text(encoding="utf-8"), _generate_valid_declarations(tree)
    contents = {cdef.CDEF: new}
    if commit != PIN["commit"]:  # otherwise the pinned archive is still valid
        quoted_url = json.dumps(_get_shareable_location(repository, commit), ensure_ascii=False)
        contents[PIN_FILE] = _PIN_TEMPLATE.format(commit=commit, repository=quoted_url)
    _replace_files(contents)
    print(*list(diff_declarations(old, new)) or ["No declaration changed."], sep="\n")
    print_status(f"pinned {commit[:9]} (previously {PIN['commit'][:9]}); run `make test` next")


def rewrite_cdef() -> None:
    """Regenerate _cdef.h from the source that a build would use."""
    _replace_files({cdef.CDEF: _generate_valid_declarations(find_source().tree)})


def diff_declarations(old: str, new: str) -> Iterator[str]:
    """Yield report lines for the declarations that differ between `old` and `new`."""
    before, after = _group_by_name(old), _group_by_name(new)
    for name in sorted(after.keys() - before.keys()):
        yield f"added    {name}"
    for name in sorted(before.keys() - after.keys()):
        yield f"removed  {name}"
    for name in sorted(before.keys() & after.keys()):
        if before[name] != after[name]:
            yield f"changed  {name}"
            for line in difflib.ndiff(before[name], after[name]):
                if line[0] in "+-":
                    yield f"    {line[0]} {line[1:].strip()}"


def _group_by_name(declarations: str) -> dict[str, list[str]]:
    lines: dict[str, list[str]] = defaultdict(list)
    for text in re.split(r"\n(?=[^\s}])", declarations.strip()):
        # Remove the body first, or an anonymous type would be named after one of its members.
        if match := _DECLARED_NAME.search(re.sub(r"(?s)\{.*\}", "{}", text)):
            lines[match[match.lastindex or 0]] += text.splitlines()
    return lines


def _generate_valid_declarations(tree: Path) -> str:
    try:
        declarations = cdef.generate_declarations(tree)
        cffi.FFI().cdef(declarations)
    except (subprocess.CalledProcessError, ParseError, cffi.CDefError, cffi.FFIError) as error:
        raise BuildError(f"Cannot parse llama.cpp's headers: {error}") from error
    return declarations


def _get_shareable_location(repository: str, commit: str) -> str:
    """Return where other clones can fetch `commit`, without credentials: it will be committed."""
    url = (
        repository
        if git.is_url(repository)
        else git.find_remote_containing(Path(repository), commit)
    )
    if url:
        return re.sub(r"^(https?://)[^/]*@", r"\1", url)
    print_status(
        f"no remote of {repository} has {commit[:9]}, so pin.toml refers to the local path. "
        "Before you share it, push the commit and set `repository` to its URL"
    )
    return repository


def _replace_files(contents: dict[Path, str]) -> None:
    """Write every file before renaming any, so that a write error changes none."""
    try:
        with ExitStack() as replacements:
            for path, text in contents.items():
                partial_path = replacements.enter_context(replace_atomically(path))
                partial_path.write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        raise BuildError(f"Cannot write {' and '.join(map(str, contents))}: {error}.") from error
