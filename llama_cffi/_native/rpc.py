"""Connections to ggml-rpc-server processes.

llama.cpp has no connection timeout, caches each endpoint permanently, and aborts on a protocol
error, so Python performs the handshake first. No server is registered with ggml, because every
later load would then use it.
"""

import os
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from llama_cffi._native import Handle, Pointer, ffi, lib, log
from llama_cffi._native.library import LIBRARY_DIRECTORY
from llama_cffi._native.system import get_backend_function
from llama_cffi.errors import ArgumentError, LoadError
from llama_cffi.platforms.locks import InterruptSafeLock
from llama_cffi.platforms.processes import EXECUTABLE_SUFFIX
from llama_cffi.platforms.sockets import reset_on_close
from llama_cffi.platforms.threads import register_after_fork

HANDSHAKE_TIMEOUT_SECONDS = 5.0
_CONNECTED_HANDSHAKE_TIMEOUT_SECONDS = 0.5

_COMMAND_HELLO, _COMMAND_DEVICE_COUNT = 14, 15
_CAPABILITIES = bytes(24)  # none, which selects plain TCP
_VERSION_BYTES = 4

type Address = tuple[str, int]

# llama.cpp shares one connection among the backends of an address, and closes it with the last.
_backends: dict[Pointer, tuple[Address, int]] = {}  # with the pid that connected
_connect_lock = InterruptSafeLock()


class RpcConnections(NamedTuple):
    devices: list[Pointer]
    handle: Handle | None  # the connections stay open while it has children


def is_built() -> bool:
    return bool(lib.ggml_backend_reg_by_name(b"RPC"))


def get_server_executable() -> Path:
    _check_built()
    return LIBRARY_DIRECTORY / f"ggml-rpc-server{EXECUTABLE_SUFFIX}"


@contextmanager
def connect_servers(endpoints: Sequence[str]) -> Iterator[RpcConnections]:
    if not endpoints:
        yield RpcConnections([], None)
        return
    _check_built()
    addresses = list(map(_resolve_endpoint, endpoints))
    if len(set(addresses)) < len(addresses):
        raise ArgumentError(f"rpc contains the same server twice: {endpoints}")
    backends: list[Pointer] = []
    handle = Handle("connection", ffi.NULL, lambda _: _free_backends(backends), close_at_exit=True)
    try:
        devices: list[Pointer] = []
        for endpoint, address in zip(endpoints, addresses, strict=True):
            with handle.borrow(), _connect_lock:
                devices += _connect_server(endpoint, address, backends)
        yield RpcConnections(devices, handle)
    finally:
        handle.close()


def _check_built() -> None:
    if not is_built():
        raise ArgumentError(
            "this build has no RPC backend; reinstall llama-cffi with CMAKE_ARGS=-DGGML_RPC=ON"
        )


def _resolve_endpoint(endpoint: str) -> Address:
    """Return the canonical address, since a second connection to one server would block."""
    host, _, port = endpoint.partition(":")
    try:
        return socket.gethostbyname(host), int(port)
    except (OSError, UnicodeError) as error:
        raise _make_error(endpoint, f"its host name has no IPv4 address ({error})") from None


def _connect_server(endpoint: str, address: Address, backends: list[Pointer]) -> list[Pointer]:
    """Return the server's devices, and append the backend that holds the connection."""
    device_count = _probe_server(endpoint, address)
    add_server = get_backend_function(
        lib.ggml_backend_reg_by_name(b"RPC"),
        "ggml_backend_rpc_add_server",
        "ggml_backend_reg_t (*)(const char *)",
    )
    with log.capture_log():
        registry = add_server(f"{address[0]}:{address[1]}".encode())
    if not registry:
        raise _make_error(endpoint, log.pop_error_message())
    cached_count = lib.ggml_backend_reg_dev_count(registry)
    if device_count not in (None, cached_count):
        raise _make_error(
            endpoint,
            f"it had {cached_count} devices earlier and has {device_count}; use another port",
        )
    devices = list(map(partial(lib.ggml_backend_reg_dev_get, registry), range(cached_count)))
    backend = lib.ggml_backend_dev_init(devices[0], b"")
    if not backend:
        raise _make_error(endpoint, log.pop_error_message())
    backends.append(backend)
    _backends[backend] = address, os.getpid()
    return devices


def _free_backends(backends: list[Pointer]) -> None:
    for backend in backends:
        _backends.pop(backend, None)
        lib.ggml_backend_free(backend)


def _probe_server(endpoint: str, address: Address) -> int | None:
    """Return the server's device count, or None if this process is already connected to it."""
    connected_pids = {pid for other, pid in _backends.copy().values() if other == address}
    if connected_pids - {os.getpid()}:
        raise _make_error(endpoint, "it was connected before this process forked")
    timeout = _CONNECTED_HANDSHAKE_TIMEOUT_SECONDS if connected_pids else HANDSHAKE_TIMEOUT_SECONDS
    try:
        device_count = _request_device_count(address, timeout)
    except TimeoutError:
        if connected_pids:  # a server handles one connection at a time
            return None
        raise _make_error(
            endpoint,
            f"the handshake timed out after {timeout:g} seconds; it is unreachable, "
            "serving another process, or not a ggml-rpc-server",
        ) from None
    except OSError as error:
        raise _make_error(endpoint, error.strerror or str(error)) from None
    if connected_pids:
        raise _make_error(endpoint, "it has restarted while a model in this process was using it")
    return device_count


def _request_device_count(address: Address, timeout: float) -> int:
    with (
        socket.create_connection(address, timeout) as connection,
        connection.makefile("rb") as responses,
    ):
        # A busy server accepts this connection later. After a normal close, writing its response
        # would kill it with SIGPIPE.
        reset_on_close(connection)

        def send_command(command: int, payload: bytes, response_size: int) -> bytes:
            connection.sendall(struct.pack("<BQ", command, len(payload)) + payload)
            if (
                responses.read(8) == struct.pack("<Q", response_size)
                and len(response := responses.read(response_size)) == response_size
            ):
                return response
            raise OSError("it is not a ggml-rpc-server of this version")

        send_command(_COMMAND_HELLO, _CAPABILITIES, _VERSION_BYTES + len(_CAPABILITIES))
        return int.from_bytes(send_command(_COMMAND_DEVICE_COUNT, b"", 4), "little")


def _make_error(endpoint: str, reason: str) -> LoadError:
    return LoadError(f"cannot use the RPC server {endpoint}: {reason}")


def _reset_after_fork() -> None:
    global _connect_lock
    _connect_lock = InterruptSafeLock()


register_after_fork(_reset_after_fork)
