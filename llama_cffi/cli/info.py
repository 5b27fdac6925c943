"""`llama-cffi info`."""

from collections.abc import Iterator

import click

from llama_cffi.cli.options import escape_unprintable, write_stdout


@click.command()
@click.option("-m", "--model", metavar="FILE", help="Also show this model's metadata.")
def info(model: str | None) -> None:
    """Show the llama.cpp commit, the backend, the devices and the CPU features."""
    rows = [*_list_system_rows(), *(_list_model_rows(model) if model is not None else ())]
    width = max(len(name) for name, _ in rows)
    for name, value in rows:
        write_stdout(f"{escape_unprintable(name):{width}}  {escape_unprintable(str(value))}\n")


def _list_system_rows() -> Iterator[tuple[str, object]]:
    from llama_cffi import system_info
    from llama_cffi.cpus import count_usable_cpus

    system = system_info()
    yield "llama.cpp", f"{system.version}, commit {system.commit}"
    yield "backend", system.backend
    yield "cmake", " ".join(system.cmake_arguments)
    for device in system.devices:
        memory = f"{device.free_bytes / 2**30:.1f} of {device.total_bytes / 2**30:.1f} GiB free"
        yield "device", f"{device.name}: {device.description}, {memory}"
    yield "threads", count_usable_cpus()
    yield "features", system.features


def _list_model_rows(source: str) -> Iterator[tuple[str, object]]:
    from llama_cffi import Model

    with Model(source, n_ctx=2, devices=["CPU"]) as model:
        yield "model", model.path
        yield "description", model.description
        yield "parameters", f"{model.n_params:,}"
        yield "vocabulary", model.n_vocab
        yield "trained context", model.n_ctx_train
        for key, value in model.metadata.items():
            yield key, value if len(value) <= 80 else f"{value[:77]}..."
