"""Options and standard stream helpers that several commands share."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import click

from llama_cffi.errors import ArgumentError

model_option = click.option(
    "-m",
    "--model",
    metavar="SOURCE",
    help="A GGUF file, a URL or hf:owner/repo[:QUANT]. Default: the default model.",
)


def _read_chat_template(_context: object, _option: object, path: Path | None) -> str | None:
    with translate_decode_error(str(path)):
        return path.read_text("utf-8-sig") if path else None


chat_template_option = click.option(
    "--chat-template",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    callback=_read_chat_template,
    help="A Jinja file that overrides the model's chat template.",
)


def read_input_text(words: Sequence[str]) -> str:
    """Return `words` joined by spaces, then redirected standard input on a new line."""
    arguments = " ".join(words)
    if sys.stdin is None or sys.stdin.isatty():  # None if file descriptor 0 is closed
        if not words:
            raise click.UsageError("no input: pass it as arguments or on standard input")
        return arguments
    with translate_decode_error("standard input"):
        return "\n".join(filter(None, [arguments, configure_stdin().read()]))


def configure_stdin() -> TextIO:
    """Return standard input, set to strict UTF-8 with an optional BOM and universal newlines."""
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
    return sys.stdin


@contextmanager
def translate_decode_error(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{name} is not UTF-8 text: {error.reason}") from None


def write_stdout(text: str) -> None:
    """Write and flush `text` as UTF-8 in any locale, keeping ANSI escape sequences."""
    click.echo(text.encode(), nl=False)


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that text from a model file cannot control the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
