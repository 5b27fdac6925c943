"""Measure one implementation on one workload, in a new process so that every cache starts cold."""

import json
import re
import signal
import sys
import time
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path

from benchmarks import implementations
from benchmarks.bare_loop import BareLoop
from benchmarks.http_servers import LlamaCffiServer, LlamaServer
from benchmarks.inputs import Request
from benchmarks.workloads import WORKLOADS

IMPLEMENTATIONS = {
    "llama_cffi": implementations.LlamaCffi,
    "llama-cffi-serve": LlamaCffiServer,
    "baseline": implementations.Baseline,
    "bare-loop": BareLoop,
    "llama-cpp-python": implementations.LlamaCppPython,
    "llama-server": LlamaServer,
    "onnxruntime": implementations.OnnxRuntime,
    "tokenizers": implementations.Tokenizers,
}
# The C functions that submit a batch or wait for its results.
_BATCH_FUNCTION = re.compile(r"(llama|shim)_\w*(process|submit|wait|synchronize|get_logits)\w*")


def measure(config):
    name, *flags = config["implementation"].split()
    workload = WORKLOADS[config["workload"]]
    start_time = time.perf_counter()
    with closing(IMPLEMENTATIONS[name](workload, config, flags)) as implementation:
        _warm_up(implementation, workload.task)
        startup_seconds = time.perf_counter() - start_time
        if config["smoke"] and workload.task == "generate":
            _truncate_requests(implementation)
        run = workload.prepare(implementation, config["case_index"])
        implementation.timelines.clear()
        initial_rss = _read_memory_status(implementation.pid, "VmRSS")
        with _time_batch_calls() as batch_seconds:
            start_time = time.perf_counter()
            output_size = run()
            seconds = time.perf_counter() - start_time
        timelines = implementation.timelines
        gaps = [b - a for timeline in timelines for a, b in pairwise(timeline[1:])]
        return {
            "seconds": seconds,
            "output_size": output_size,
            "startup_seconds": startup_seconds,
            "host_seconds": seconds - sum(batch_seconds) if batch_seconds else None,
            "first_token_p99": _compute_p99([line[1] - line[0] for line in timelines]),
            "inter_token_p99": _compute_p99(gaps),
            "model_bytes": Path(config["model"]).stat().st_size,
            "initial_rss": initial_rss,
            "peak_rss": _read_memory_status(implementation.pid, "VmHWM"),
        }


def _warm_up(implementation, task):
    if task == "embed":
        implementation.embed(["Hello"])
    elif task == "tokenize":
        implementation.decode(implementation.encode("Hello"))
    else:
        implementation.generate([Request([100], 1)])


def _truncate_requests(implementation):
    generate, chat = implementation.generate, getattr(implementation, "chat", None)

    def generate_truncated(requests, concurrency=None, **options):
        requests = [Request(prompt[-32:], min(count, 4)) for prompt, count in requests[:3]]
        return generate(requests, concurrency=concurrency and 2, **options)

    def chat_truncated(messages, max_tokens):
        return chat([message | {"content": message["content"][:32]} for message in messages], 1)

    implementation.generate, implementation.chat = generate_truncated, chat_truncated


@contextmanager
def _time_batch_calls():
    """Yield a list that receives the duration of each call to a _BATCH_FUNCTION, on any thread.

    Every other call site is disabled after its first call, so it runs at full speed.
    """
    monitoring, events, tool = sys.monitoring, sys.monitoring.events, sys.monitoring.PROFILER_ID
    durations, start_times = [], {}

    def on_call(code, offset, function, first_argument):
        is_builtin = isinstance(function, type(len))
        if not (is_builtin and _BATCH_FUNCTION.fullmatch(function.__name__)):
            return monitoring.DISABLE
        start_times[code, offset] = time.perf_counter()
        return None

    def on_return(code, offset, function, first_argument):
        if start_time := start_times.pop((code, offset), None):
            durations.append(time.perf_counter() - start_time)

    monitoring.use_tool_id(tool, __name__)
    monitoring.register_callback(tool, events.CALL, on_call)
    monitoring.register_callback(tool, events.C_RETURN, on_return)
    monitoring.set_events(tool, events.CALL)
    try:
        yield durations
    finally:
        monitoring.free_tool_id(tool)


def _compute_p99(values):
    return sorted(values)[len(values) * 99 // 100] if values else None


def _read_memory_status(pid, field):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a server is stopped too
    print(json.dumps(measure(json.loads(sys.argv[1]))))
