"""Runs the app under uvicorn."""

import errno
import logging
import signal
import socket
from dataclasses import replace

import uvicorn
from starlette.types import ASGIApp

from llama_cffi.errors import ArgumentError
from llama_cffi.server.access import is_external_address
from llama_cffi.server.app import create_app
from llama_cffi.server.errors import logger
from llama_cffi.server.settings import Settings

_ADDRESS_UNAVAILABLE_ERRNOS = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


def run_server(settings: Settings, listen: str, drain_seconds: int) -> None:
    """Serve on `listen` (HOST:PORT) until a signal arrives. An empty host is every interface."""
    host, port = _parse_listen_address(listen)
    listeners = _bind_sockets(host, port, settings)
    settings = replace(settings, allowed_hosts=[*settings.allowed_hosts, host or "localhost"])
    server = create_uvicorn_server(create_app(settings), settings, drain_seconds)
    # After draining, uvicorn raises the signal again. This handler makes the exit status 0.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    _configure_logging()
    display_host = f"[{host}]" if ":" in host else host or "localhost"
    logger.info("serving on http://%s:%d", display_host, listeners[0].getsockname()[1])
    server.run(listeners)


def create_uvicorn_server(
    app: ASGIApp, settings: Settings, drain_seconds: int = 30
) -> uvicorn.Server:
    """Return a server that on SIGTERM stops listening and waits `drain_seconds` for requests."""
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",  # "info" logs URLs, which may contain an API key
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws_max_size=settings.max_body_bytes,
        ws_per_message_deflate=False,
        # Longer than clients' idle timeouts, or a client could reuse a closing connection.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=drain_seconds,
    )
    return uvicorn.Server(config)


def _configure_logging() -> None:
    """Show only the server's log: llama.cpp logs cancellations as errors and may quote prompts."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def _parse_listen_address(listen: str) -> tuple[str, int]:
    host, colon, port = listen.rpartition(":")
    if not (colon and port.isdecimal() and len(port) <= 5 and int(port) < 2**16):
        raise ArgumentError(f"--listen must be HOST:PORT, not {listen!r}")
    return host.strip("[]"), int(port)


def _bind_sockets(host: str, port: int, settings: Settings) -> list[socket.socket]:
    """Return a listening socket for each address of `host` that exists on this machine."""
    listeners: list[socket.socket] = []
    try:
        address_infos = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        addresses = {str(address[0]): family for family, _, _, _, address in address_infos}
        if any(map(is_external_address, addresses)) and not settings.may_be_exposed:
            raise ArgumentError(
                f"--listen {host}:{port} is reachable from other machines; "
                "pass --api-key or --allow-unauthenticated"
            )
        for address, family in addresses.items():
            try:
                listeners.append(socket.create_server((address, port), family=family))
            except OSError as error:
                # "localhost" often has an IPv6 address on machines without IPv6.
                if error.errno not in _ADDRESS_UNAVAILABLE_ERRNOS:
                    raise
            else:
                listeners[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                port = listeners[-1].getsockname()[1]
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"cannot listen on {host}:{port}: {error}") from None
    if not listeners:
        raise ArgumentError(f"cannot listen on {host}:{port}: this machine has no such address")
    return listeners
