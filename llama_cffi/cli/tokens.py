"""The commands that load only a model's tokenizer."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path

import click

from llama_cffi.cli.options import escape_unprintable, model_option, read_input_text, write_stdout
from llama_cffi.errors import ArgumentError, LibraryError, LoadError

_COLOURS = ("bright_cyan", "bright_yellow", "bright_green", "bright_magenta")


@click.command()
@model_option
@click.argument("words", nargs=-1)
@click.option("--add-special", is_flag=True, help="Add the model's special tokens, such as BOS.")
@click.option("--parse-special", is_flag=True, help="Parse control tokens in the text.")
@click.option("--strict", is_flag=True, help="Reject text that does not round-trip.")
@click.option("--show", is_flag=True, help="Print the pieces in colour instead of the ids.")
def encode(model: str | None, words: tuple[str, ...], show: bool, **options: bool) -> None:
    """Print the token ids of WORDS and standard input, joined as by `predict`."""
    from llama_cffi.tokenizer import Tokenizer

    with Tokenizer(model) as tokenizer:
        tokens = tokenizer.encode(read_input_text(words), **options)
        if show:
            click.echo(_format_pieces([tokenizer.piece(token) for token in tokens]))
        else:
            click.echo(" ".join(map(str, tokens)))


@click.command()
@model_option
@click.argument("ids", nargs=-1)
@click.option("--special/--no-special", default=True, help="Print control tokens or omit them.")
def decode(model: str | None, ids: tuple[str, ...], special: bool) -> None:
    """Print the text of the token IDS, followed by those on standard input."""
    from llama_cffi.tokenizer import Tokenizer

    tokens = [_parse_token_id(word) for word in read_input_text(ids).replace(",", " ").split()]
    with Tokenizer(model) as tokenizer:
        write_stdout(tokenizer.decode(tokens, special=special) + "\n")


@click.command("check-tokenizer")
@click.argument("model")
@click.option(
    "--reference",
    type=click.Path(exists=True, path_type=Path),
    help="A tokenizer.json, its directory or another GGUF file, which must produce the same ids.",
)
@click.option("--examples", default=500, type=click.IntRange(1), show_default=True)
@click.option("--seed", default=0, type=click.IntRange(0), show_default=True)
def check_tokenizer(model: str, reference: Path | None, examples: int, seed: int) -> None:
    """Run property-based tests on MODEL's tokenizer."""
    from llama_cffi import testing
    from llama_cffi.tokenizer import Tokenizer

    properties: dict[str, Callable[..., None]] = {
        "round trip": testing.check_round_trip,
        "incremental decoding": testing.check_incremental,
        "offsets": testing.check_offsets,
    }
    if reference:
        properties["agreement"] = partial(
            testing.check_agreement, reference=_load_reference_encoder(reference)
        )
    failed = False
    with Tokenizer(model) as tokenizer:
        if tokenizer.normalises:
            click.echo("known loss: the tokenizer normalises text; testing lower-case words only")
        elif missing_bytes := bytes(sorted(tokenizer.missing_bytes)):
            click.echo(f"known loss: no token for the bytes {missing_bytes.hex(' ')}")
        for name, check in properties.items():
            try:
                check(tokenizer, examples=examples, seed=seed)
            except testing.CheckFailedError as failure:
                click.echo(f"{name}: FAILED: {failure}")
                failed = True
            else:
                click.echo(f"{name}: ok")
    if failed:
        raise SystemExit(1)


def _format_pieces(pieces: list[bytes]) -> str:
    """Colour each piece, and separate them with bars because a pipe strips the colour."""
    return "|".join(
        click.style(
            escape_unprintable(piece.decode(errors="backslashreplace")), fg="black", bg=colour
        )
        for piece, colour in zip(pieces, cycle(_COLOURS))
    )


def _parse_token_id(word: str) -> int:
    try:
        return int(word)
    except ValueError:
        raise ArgumentError(f"{word[:40]!r} is not a token id") from None


def _load_reference_encoder(reference: Path) -> Callable[[str], Sequence[int]]:
    if reference.suffix == ".gguf":
        from llama_cffi.tokenizer import Tokenizer

        return partial(Tokenizer(reference).encode, parse_special=True)
    from llama_cffi.client.hf_tokenizer import load_tokenizer_json

    path = reference / "tokenizer.json" if reference.is_dir() else reference
    try:
        tokenizer = load_tokenizer_json(path)
    except ImportError:
        raise LibraryError(f"--reference {path} requires: pip install tokenizers") from None
    except Exception as error:  # tokenizers 0.23 raises plain Exception
        raise LoadError(f"cannot load --reference {path}: {error}") from None
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids
