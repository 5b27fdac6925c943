"""`llama-cffi pull`, `list` and `rm`."""

from dataclasses import replace

import click

from llama_cffi import sources
from llama_cffi.cli.options import write_stdout
from llama_cffi.sources.remote import parse_remote


@click.command()
@click.argument("source", required=False)
@click.option("--refresh", is_flag=True, help="Download again, even if it is cached.")
@click.option("--parallel", default=3, show_default=True, help="Shards to download at once.")
@click.option("--sha256", multiple=True, help="Expected hash for a URL. Repeat for each shard.")
@click.option(
    "-H",
    "--header",
    multiple=True,
    metavar="'NAME: VALUE'",
    help="HTTP header for a URL. Repeatable.",
)
def pull(
    source: str | None,
    refresh: bool,
    parallel: int,
    sha256: tuple[str, ...],
    header: tuple[str, ...],
) -> None:
    """Download SOURCE (a URL or hf:owner/repo[:QUANT]) or the default model. Print its path."""
    remote = parse_remote(source)
    if isinstance(remote, sources.Url):
        headers = {name: value.strip() for name, _, value in (h.partition(":") for h in header)}
        remote = replace(remote, sha256=sha256 or None, headers=headers)
    elif sha256 or header:
        raise click.UsageError("--sha256 and --header are only for URLs")
    write_stdout(f"{sources.pull(remote or source, refresh=refresh, parallel=parallel).path}\n")


@click.command("list")
@click.option("--validate", is_flag=True, help="Check every file's hash; fail if one is wrong.")
@click.pass_context
def list_models(context: click.Context, validate: bool) -> None:
    """Show the cached models: id, size and name."""
    found_corruption = False
    for model in sources.cached():
        problem = model.problem(thorough=validate)
        note = f"  (corrupt: {problem})" if problem else ""
        write_stdout(f"{model.id}  {model.size / 1e6:>9,.1f} MB  {model.name}{note}\n")
        found_corruption |= bool(problem)
    if validate and found_corruption:
        context.exit(1)


@click.command()
@click.argument("names", nargs=-1)
@click.option(
    "--all", "remove_all", is_flag=True, help="Delete every model and incomplete download."
)
def rm(names: tuple[str, ...], remove_all: bool) -> None:
    """Delete cached models, by the names or ids that `list` shows. Print the space freed."""
    if bool(names) == remove_all:
        raise click.UsageError("pass either names or --all")
    results = [sources.clear()] if remove_all else map(sources.remove, names)
    for result in results:
        write_stdout(f"Freed {result.freed_bytes / 1e6:,.1f} MB\n")
        for path in result.kept_paths:
            write_stdout(f"Kept {path}, which other programs may use; see `hf cache rm`\n")
