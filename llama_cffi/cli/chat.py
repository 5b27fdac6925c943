"""`llama-cffi chat`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from llama_cffi.cli.generation_options import (
    add_generation_options,
    load_model_and_sampling,
    warn_if_context_full,
)
from llama_cffi.cli.options import (
    chat_template_option,
    configure_stdin,
    translate_decode_error,
    write_stdout,
)
from llama_cffi.errors import ContextFullError

if TYPE_CHECKING:
    from llama_cffi.chat import ChatStream


@click.command()
@click.option("--system", help="The system message.")
@chat_template_option
@click.option("--reasoning/--no-reasoning", default=True, help="Enable the model's reasoning.")
@click.option("--reasoning-budget", type=int, help="Maximum number of reasoning tokens.")
@add_generation_options
def chat(system: str | None, chat_template: str | None, model: str | None, **flags: Any) -> None:
    """Chat with a model. Each input line is one user message.

    Ctrl-C cancels a reply, /clear resets the conversation, and Ctrl-D exits.
    """
    options = {
        name: flags[name] for name in ("max_tokens", "stop", "reasoning", "reasoning_budget")
    }
    loaded_model, sampling = load_model_and_sampling(model, flags, chat_template=chat_template)
    initial_messages = [] if system is None else [{"role": "system", "content": system}]
    messages = initial_messages
    with loaded_model:
        for line in _read_lines():
            if line.strip() == "/clear":
                messages = initial_messages
                continue
            request_messages = [*messages, {"role": "user", "content": line}]
            try:
                stream = loaded_model.chat_stream(request_messages, sampling, **options)
                messages = [*request_messages, _print_reply(stream, flags["max_tokens"])]
            except KeyboardInterrupt:  # before the first token
                write_stdout("\n")
            except ContextFullError as error:
                if not sys.stdin.isatty():
                    raise
                click.echo(f"{error}, or /clear the conversation", err=True)


def _read_lines() -> Iterator[str]:
    if sys.stdin is None:
        raise click.UsageError("no input: standard input is closed")
    lines = _read_terminal_lines() if sys.stdin.isatty() else _read_piped_lines()
    return (line for line in lines if line.strip())


def _read_piped_lines() -> Iterator[str]:
    """Yield lines lazily, so that a program can read each reply before it sends the next."""
    with translate_decode_error("standard input"):
        for line in configure_stdin():
            yield line.removesuffix("\n")


def _read_terminal_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  adds line editing and history to `input`
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    write_stdout("\n")


def _print_reply(stream: ChatStream, max_tokens: int | None) -> dict[str, Any]:
    """Print the reply (reasoning to stderr) and return its message, partial after Ctrl-C."""
    texts, is_reasoning, completion = [], False, None
    with stream, contextlib.suppress(KeyboardInterrupt):
        for chunk in stream:
            if chunk.reasoning or (is_reasoning and chunk.text):
                is_reasoning = not chunk.text
                click.secho(chunk.reasoning, dim=True, nl=not is_reasoning, err=True)
            texts.append(chunk.text)
            write_stdout(chunk.text)
            completion = chunk.completion
    write_stdout("\n")
    warn_if_context_full(completion, max_tokens)
    return {"role": "assistant", "content": "".join(texts)}
