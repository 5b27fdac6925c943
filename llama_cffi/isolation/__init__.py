"""Runs untrusted input in a worker process, where it has resource limits and may safely crash.

A job is a `*_job.py` file that defines `handle_request(request)`. The worker loads it by path,
which avoids importing the package that contains it.
"""

from llama_cffi.isolation.worker import WorkerError, WorkerProcess

__all__ = ["WorkerError", "WorkerProcess"]
