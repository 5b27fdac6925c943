"""The `serve`, `service` and `dev` commands."""

import copy
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import click

from llama_cffi.cli.load_options import LOAD_FLAGS, add_load_options, get_load_options
from llama_cffi.cli.options import chat_template_option
from llama_cffi.cli.rpc import rpc_server
from llama_cffi.errors import LibraryError, LlamaError
from llama_cffi.options import LoadOptions

if TYPE_CHECKING:
    from llama_cffi.server import Settings

_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


class _ApiKeyType(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        """Split at line breaks. click splits at spaces, which would make each word a key."""
        return rv.strip().splitlines() or [rv]


def _parse_aliases(_context: object, _option: object, values: tuple[str, ...]) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for value in values:
        alias, _, model = value.partition("=")
        if not (alias and model):
            raise click.BadParameter(f"{value!r} is not NAME=MODEL")
        if aliases.setdefault(alias, model) != model:
            raise click.BadParameter(f"{alias!r} is given for two models")
    return aliases


def _read_model_options(_context: object, _option: object, file: BinaryIO | None) -> dict[str, Any]:
    try:
        return tomllib.load(file) if file else {}
    except ValueError as error:  # invalid TOML or UTF-8
        raise click.BadParameter(f"the file is not TOML: {error}") from None


def _add_server_options[F: Callable[..., Any]](command: F) -> F:
    option, integer_option = click.option, partial(click.option, type=click.IntRange(1))
    options = [
        option("-l", "--listen", default="localhost:7272", show_default=True, metavar="HOST:PORT"),
        option("--port", type=click.IntRange(0, 65535), help="Replaces the port of --listen."),
        option(
            "-m", "--models", metavar="DIRECTORY|SOURCE", help="GGUF files to serve, or one model."
        ),
        option("-d", "--default-model", metavar="NAME|FILE", help="For requests without a model."),
        option(
            "--alias",
            "aliases",
            multiple=True,
            metavar="NAME=MODEL",
            callback=_parse_aliases,
            help="Another name for a model; * is any unknown name. May be repeated.",
        ),
        option(
            "--model-options",
            type=click.File("rb"),
            callback=_read_model_options,
            help="A TOML file with a table of load options for each model name.",
        ),
        chat_template_option,
        option("-w", "--www", type=_DIRECTORY, help="Static files that replace the playground."),
        option(
            "--api-key",
            type=_ApiKeyType(),
            multiple=True,
            envvar="LLAMA_CFFI_API_KEY",
            show_envvar=True,
            help="Require this bearer token. May be repeated; each key has its own caches.",
        ),
        option("--allow-unauthenticated", is_flag=True, help="Serve remote clients without a key."),
        option("--allow-host", "allowed_hosts", multiple=True, help="Also accept this Host name."),
        option(
            "--allow-origin",
            "allowed_origins",
            multiple=True,
            metavar="ORIGIN",
            help="Accept requests from the web pages of this origin. May be repeated.",
        ),
        option("--allow-embedding-token-ids", is_flag=True, help="Accept token ids to embed."),
        integer_option("--memory-budget", metavar="MIB", help="Host memory. Default: 3/4 of it."),
        integer_option("--max-requests", help="Running or queued. Default: 256."),
        integer_option("--max-body", metavar="MIB", help="Default: 32."),
        integer_option("--drain", default=30, metavar="SECONDS", help="After SIGTERM: 30."),
        option("--parallel", type=int, help="Requests in one batch. Default: by device."),
        add_load_options,
    ]
    for add_option in reversed(options):
        command = add_option(command)
    return command


@click.command()
@_add_server_options
def serve(listen: str, port: int | None, drain: int, **flags: Any) -> None:
    """Serve models over HTTP: the APIs of OpenAI, Anthropic, llama-server, TGI and llm-go."""
    with _require_server_extra():
        from llama_cffi.server.runner import run_server

    run_server(_build_settings(flags), _replace_port(listen, port), drain)


service = copy.copy(serve)
service.name, service.short_help = "service", "Another name for serve."


@click.command()
@_add_server_options
@click.option("--watch", type=_DIRECTORY, multiple=True, help="Also watch this directory.")
def dev(watch: tuple[Path, ...], listen: str, port: int | None, drain: int, **flags: Any) -> None:
    """Serve, and restart when a Python file changes."""
    with _require_server_extra():
        from watchfiles import PythonFilter, run_process

        settings = _build_settings(flags)
    run_process(
        Path(__file__).parents[1],
        *watch,
        target=_run_dev_server,
        args=(settings, _replace_port(listen, port), drain),
        watch_filter=PythonFilter(),
        callback=lambda _: click.echo("restarting", err=True),
    )


COMMANDS = (serve, service, dev, rpc_server)


def _run_dev_server(settings: Settings, listen: str, drain: int) -> None:
    from llama_cffi.server.runner import run_server

    try:
        run_server(settings, listen, drain)
    except LlamaError as error:
        raise SystemExit(f"Error: {error}") from None
    except KeyboardInterrupt:  # watchfiles sends SIGINT to restart the process
        return


def _replace_port(listen: str, port: int | None) -> str:
    return listen if port is None else f"{re.sub(r':[0-9]+$', '', listen)}:{port}"


def _build_settings(flags: dict[str, Any]) -> Settings:
    from llama_cffi.server import Settings

    values = {name: value for name, value in flags.items() if value not in (None, ())}
    for flag, name in {"memory_budget": "memory_budget", "max_body": "max_body_bytes"}.items():
        if flag in values:
            values[name] = values.pop(flag) * 2**20
    options = get_load_options(flags)
    options |= cast(
        LoadOptions,
        {name: values.pop(name) for name in ("parallel", "chat_template") if name in values},
    )
    if (source := values.pop("models", None)) is not None:
        if Path(source).is_dir():
            values["models"] = Path(source)
        elif values.setdefault("default_model", source) != source:
            raise click.UsageError(
                f"with --default-model, --models must be a directory: {source!r}"
            )
    server_values = {name: value for name, value in values.items() if name not in LOAD_FLAGS}
    return Settings(load_options=options, **server_values)


@contextmanager
def _require_server_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise LibraryError(
            f"the server needs {error.name}; in llama-cffi's clone, run: pip install '.[server]'"
        ) from None
