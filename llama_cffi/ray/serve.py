"""The HTTP server as a Ray Serve application."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llama_cffi import checks
from llama_cffi.errors import ArgumentError
from llama_cffi.ray.worker import apply_worker_thread_count

if TYPE_CHECKING:  # slow to import, and Ray Data's workers do not need them
    from ray.serve import Application

    from llama_cffi.server import Settings


def application(settings: Settings | None = None, **options: Any) -> Application:
    """Return an application for `serve.run`, in which each replica is an independent server.

    `options` are passed to `serve.deployment`.
    """
    from fastapi import FastAPI  # Ray evaluates the annotations of create_replica_app
    from ray import serve

    from llama_cffi.server import Settings, create_app

    resolved = Settings() if settings is None else settings
    if not isinstance(resolved, Settings):
        raise checks.make_type_error("settings", "a llama_cffi.server.Settings", resolved)
    _check_proxy(resolved)

    def create_replica_app() -> FastAPI:
        _check_proxy(resolved)  # the cluster's environment may differ from the driver's
        load_options = apply_worker_thread_count(resolved.load_options)
        return create_app(replace(resolved, load_options=load_options))

    # Ray's default of 5 would underfill the batches. Exceed max_requests, so our 429 is reachable.
    options = {"name": "llama-cffi", "max_ongoing_requests": 2 * resolved.max_requests, **options}
    return serve.deployment(**options)(serve.ingress(create_replica_app)()).bind()


def _check_proxy(settings: Settings) -> None:
    """Require a key with HAProxy: it listens on every interface and forwards over loopback."""
    if os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1" and not settings.may_be_exposed:
        raise ArgumentError(
            "RAY_SERVE_ENABLE_HA_PROXY=1 exposes the server to other machines; "
            "set api_key, or allow_unauthenticated=True"
        )
