"""`llama-cffi batch`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llama_cffi import sources
from llama_cffi.cli.generation_options import add_generation_options, load_model_and_sampling
from llama_cffi.cli.load_options import get_load_options
from llama_cffi.cli.options import chat_template_option
from llama_cffi.options import LoadOptions
from llama_cffi.platforms.locks import InterruptSafeLock

if TYPE_CHECKING:
    from llama_cffi.batch.job import BatchJob

EXIT_SOME_LINES_FAILED = 3

# The other load flags, such as threads and devices, affect only rounding, so they may change.
_JOB_ID_LOAD_FLAGS = ("n_ctx", "kv_cache_tokens", "cache_type_k", "cache_type_v")
_FILE_PATH = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("source", metavar="IN.jsonl", type=_FILE_PATH)
@click.argument("output", metavar="OUT.jsonl", type=_FILE_PATH)
@click.option("--defaults", default="{}", metavar="JSON", help="Default options for every line.")
@click.option(
    "--parallel", type=int, help="Lines generated concurrently. Default: 64, or 256 on a GPU."
)
@click.option(
    "--pass-through",
    "passthrough_keys",
    multiple=True,
    metavar="KEY",
    help='Copy this key of each line to "input" in its result. May be repeated.',
)
@click.option(
    "--retry-failed",
    "previous_path",
    type=_FILE_PATH,
    metavar="OLD.jsonl",
    help="Copy the successful results of this output, and compute only the other lines.",
)
@chat_template_option
@click.option("--mmproj", metavar="SOURCE", help="The projector, for images and audio.")
@add_generation_options
def batch(source: Path, output: Path, model: str | None, **flags: Any) -> None:
    """Write a result to OUT.jsonl for each line of IN.jsonl. Rerun it to resume a stopped job.

    A line is a JSON object with "prompt", "messages" or "embed", an optional "id", and per-line
    options, or a request in OpenAI's batch format. The exit status is 3 if the job is complete but
    some lines failed.
    """
    from llama_cffi.batch.job import open_job
    from llama_cffi.batch.rows import SAMPLING_OPTIONS

    defaults = _parse_defaults(flags)
    template, mmproj = flags["chat_template"], flags["mmproj"]
    extra_load_options: LoadOptions = {
        "parallel": flags["parallel"],
        "chat_template": template,
        "mmproj": mmproj,
    }
    names = [*SAMPLING_OPTIONS, *_JOB_ID_LOAD_FLAGS]
    job_id_flags = {name: flags[name] for name in names if flags.get(name) not in (None, ())}
    options = [sorted(job_id_flags.items()), sorted(defaults.items()), template]
    model_files = [sources.resolve(model)]
    if mmproj:
        model_files.append(sources.resolve(mmproj, projector=True))

    with open_job(
        source,
        output,
        model_files=model_files,
        options=options,
        passthrough_keys=flags["passthrough_keys"],
        previous_path=flags["previous_path"],
    ) as job:
        if job.completed_count:
            click.echo(
                f"{job.completed_count:,} of {job.line_count:,} lines are already complete",
                err=True,
            )
        if job.has_openai_format and (
            given := sorted(SAMPLING_OPTIONS & {*job_id_flags} | {*defaults})
        ):
            raise click.UsageError(f"with OpenAI batch lines, set {given[0]} in each line's body")
        if job.completed_count < job.line_count and job.has_openai_format:
            load_options = get_load_options(flags) | extra_load_options
            _show_progress(job, job.run_openai_lines(model, load_options))
        elif job.completed_count < job.line_count:
            loaded_model, sampling = load_model_and_sampling(model, flags, **extra_load_options)
            with loaded_model:
                _show_progress(job, job.run(loaded_model, sampling, defaults))
    click.echo(
        f"{job.line_count - job.failed_count:,} succeeded, {job.failed_count:,} failed", err=True
    )
    if job.failed_count:
        raise SystemExit(EXIT_SOME_LINES_FAILED)


def _parse_defaults(flags: dict[str, Any]) -> dict[str, Any]:
    from llama_cffi.batch import jsonl, rows

    defaults = rows.normalize_options(jsonl.parse_object("--defaults", flags["defaults"]))
    rows.check_option_names(defaults, rows.ALL_OPTIONS)
    for name in defaults:
        if flags.get(name) not in (None, ()):
            raise click.UsageError(f"{name} is set both by its flag and in --defaults")
    return defaults | rows.normalize_options(
        {"max_tokens": flags["max_tokens"], "stop": flags["stop"] or None}
    )


def _show_progress(job: BatchJob, line_errors: Iterable[tuple[int, str | None]]) -> None:
    from tqdm import tqdm

    # tqdm's default multiprocessing lock starts a tracker process, and leaks if we are killed.
    tqdm.set_lock(InterruptSafeLock())
    # Results arrive in bursts, so only the overall mean rate gives a stable estimate.
    with tqdm(
        total=job.line_count, initial=job.completed_count, unit="line", smoothing=0, disable=None
    ) as bar:
        for number, error in line_errors:
            if error:
                bar.write(f"line {number}: {error}", sys.stderr)
            bar.update()
