"""The worker's entry point: `worker_main.py JOB SEARCH_PATH...`. Each import adds startup latency.

Requests are marshalled. Responses are JSON lines, since untrusted input may corrupt the worker.
"""

import json
import marshal
import os
import sys
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType


def main(job_path: str, *search_path: str) -> None:
    responses = os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(2, 1)  # native code may write to stdout
    os.environ["GGML_NO_BACKTRACE"] = "1"

    # Import the same copy of the package as the parent, which may not be on `search_path`.
    sys.path.insert(0, __file__.rsplit(os.sep, 3)[0])
    from llama_cffi.platforms import limits, threads

    sys.path[:] = search_path
    limits.disable_crash_dumps()
    try:
        job = _load_job(job_path)
        while True:  # until EOFError
            request, cpu_seconds, memory_bytes, stack_bytes = marshal.load(sys.stdin.buffer)
            call = partial(job.handle_request, request)
            with limits.limit_resources(cpu_seconds, memory_bytes):
                result = threads.call_with_stack_size(stack_bytes, call) if stack_bytes else call()
            print(json.dumps({"result": result}), file=responses, flush=True)
    except Exception as error:
        response = {"error": repr(error)[:200], "out_of_memory": isinstance(error, MemoryError)}
        print(json.dumps(response), file=responses, flush=True)


def _load_job(job_path: str) -> ModuleType:
    job, loader = ModuleType("job"), SourceFileLoader("job", job_path)
    try:
        loader.exec_module(job)
    except ModuleNotFoundError:  # an editable install may need the import hook that `site` adds
        import site

        site.main()
        loader.exec_module(job)
    return job


if __name__ == "__main__":
    main(*sys.argv[1:])
