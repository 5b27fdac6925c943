"""The `llama-cffi` command. Commands import the library lazily, to keep `--help` fast."""

from typing import Any

import click

from llama_cffi.cli import batch, cache, chat, info, predict, quantize, serve, tokens
from llama_cffi.errors import LlamaError


class _OneLineErrorGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LlamaError as error:
            raise click.ClickException(" ".join(str(error).split())) from error
        except click.UsageError as error:
            raise click.UsageError(error.format_message()) from error  # without the usage text
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(cls=_OneLineErrorGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="llama-cffi")
def main() -> None:
    """Run language models with llama.cpp."""


for _command in (
    chat.chat,
    predict.predict,
    batch.batch,
    tokens.encode,
    tokens.decode,
    tokens.check_tokenizer,
    info.info,
    *serve.COMMANDS,
    cache.pull,
    cache.list_models,
    cache.rm,
    quantize.quantize,
):
    main.add_command(_command)
