"""`llama-cffi predict`."""

from typing import Any

import click

from llama_cffi.cli.generation_options import (
    add_generation_options,
    load_model_and_sampling,
    warn_if_context_full,
)
from llama_cffi.cli.options import read_input_text, write_stdout


@click.command()
@click.argument("words", nargs=-1)
@add_generation_options
def predict(
    words: tuple[str, ...],
    model: str | None,
    max_tokens: int | None,
    stop: tuple[str, ...],
    **flags: Any,
) -> None:
    """Stream the continuation of WORDS and standard input.

    If both are given, standard input follows WORDS on a new line.
    """
    prompt = read_input_text(words)
    loaded_model, sampling = load_model_and_sampling(model, flags)
    with loaded_model:
        for chunk in loaded_model.stream(prompt, sampling, max_tokens=max_tokens, stop=stop):
            write_stdout(chunk.text)
    write_stdout("\n")
    warn_if_context_full(chunk.completion, max_tokens)
