"""Estimates a model's memory and test-runs it in a worker process, where a crash is harmless."""

import pickle
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llama_cffi.errors import LoadError
from llama_cffi.isolation import WorkerError, WorkerProcess
from llama_cffi.options import LoadOptions
from llama_cffi.server.memory_budget import HOST_DEVICE, MemoryEstimate

_JOB = Path(__file__).with_name("model_validation_job.py")
_MAX_SECONDS = 900


def validate_model(
    path: Path, options: LoadOptions, check_estimate: Callable[[MemoryEstimate], None]
) -> MemoryEstimate:
    """Return the estimate for `Model(path, **options)`, or raise LoadError if it cannot run.

    `check_estimate` can reject the model before any of its weights are read.
    """
    picklable_options = {name: value for name, value in options.items() if not callable(value)}
    arguments = pickle.dumps((path, picklable_options))
    try:
        with WorkerProcess(_JOB) as worker:
            estimate = _parse_estimate(**_call_job(worker, "estimate", arguments))
            check_estimate(estimate)
            _call_job(worker, "run", arguments)
    except WorkerError as error:
        reasons = {
            "time": f"validation timed out after {_MAX_SECONDS} seconds",
            "crash": f"it crashes llama.cpp ({error})",
        }
        reason = reasons.get(error.cause, f"the validation process failed: {error}")
        raise LoadError(f"cannot load {path}: {reason}") from None
    return estimate


def _call_job(worker: WorkerProcess, step: str, arguments: bytes) -> Any:
    response = worker.call_worker((step, arguments), timeout_seconds=_MAX_SECONDS)
    if "error" in response:
        raise LoadError(response["error"])
    return response["result"]


def _parse_estimate(
    devices: list[dict[str, Any]], capped_n_ctx: int | None = None
) -> MemoryEstimate:
    estimate = MemoryEstimate(Counter(), {}, capped_n_ctx)
    for device in devices:
        name = HOST_DEVICE if device["uses_host_memory"] else device["name"]
        estimate.required_bytes[name] += device["required_bytes"]
        if name != HOST_DEVICE and device["total_bytes"]:
            estimate.gpu_free_bytes[name] = device["free_bytes"]
    return estimate
