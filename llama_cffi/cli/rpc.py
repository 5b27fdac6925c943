"""`llama-cffi rpc-server`."""

import os

import click

from llama_cffi.errors import LibraryError


@click.command("rpc-server")
@click.option("--host", default="127.0.0.1", show_default=True, help="An IPv4 address to bind.")
@click.option("--port", type=click.IntRange(1, 65535), default=50052, show_default=True)
@click.option("--device", "devices", multiple=True, metavar="NAME", help="Default: GPUs, or CPU.")
@click.option("--threads", type=click.IntRange(1), help="Default: one per core.")
@click.option("--cache", is_flag=True, help="Cache large tensors on disk, for faster loads.")
def rpc_server(
    host: str, port: int, devices: tuple[str, ...], threads: int | None, cache: bool
) -> None:
    """Expose this machine's devices to remote models. There is no authentication."""
    import socket

    from llama_cffi._native.rpc import get_server_executable
    from llama_cffi.cpus import count_usable_cpus

    executable = get_server_executable()
    try:  # on a bind failure, rpc-server exits with status 0 and omits the cause
        with socket.create_server((host, port)) as probe_socket:
            host = probe_socket.getsockname()[0]
    except OSError as error:
        raise click.ClickException(f"cannot listen on {host}:{port}: {error.strerror}") from None
    arguments = ["--host", host, "--port", str(port)]
    arguments += ["--threads", str(threads or count_usable_cpus())]
    arguments += ["--device", ",".join(devices)] if devices else []
    arguments += ["--cache"] if cache else []
    # It inherits Python's SIG_IGN for SIGPIPE, so a client's disconnect does not kill it.
    try:
        os.execv(executable, [executable, *arguments])
    except OSError as error:
        raise LibraryError(f"cannot run {executable}: {error.strerror}") from None
