"""Format measurements as Markdown tables.

`results` maps workload name -> implementation -> one measurement per round. A speedup is the median
over the rounds of the other implementation's time divided by ours.
"""

from statistics import median

from benchmarks.workloads import (
    BARE_LOOP,
    BASELINE,
    LLAMA_CFFI,
    LLAMA_CFFI_SERVER,
    LLAMA_CPP,
    WORKLOADS,
)

_METRICS = {
    "seconds": lambda m: m["seconds"],
    "tokens/s": lambda m: m["output_size"] / m["seconds"],
    "MiB beyond the weights": lambda m: (m["peak_rss"] - m["model_bytes"]) / 2**20,
    "KiB per prompt": lambda m: (m["peak_rss"] - m["initial_rss"]) / m["output_size"] / 2**10,
}


def compute_speedup(metric, our_rounds, other_rounds):
    """Return how many times better we are. For a memory metric, that is how many times smaller."""
    get_value, exponent = _METRICS[metric], -1 if metric == "tokens/s" else 1
    pairs = zip(our_rounds, other_rounds, strict=False)
    return median((get_value(other) / get_value(ours)) ** exponent for ours, other in pairs)


def format_summary(results):
    header = ["Workload", "llama_cffi", "Against the best peer", "Best peer"]
    header += ["Our server against it", f"Against {LLAMA_CPP}"]
    header += ["Against the bare loop", "Against the baseline"]
    rows = [_summarize(WORKLOADS[name], r) for name, r in results.items() if LLAMA_CFFI in r]
    return _format_table(header, rows)


def _summarize(workload, result):
    def get_speedup(other, ours=LLAMA_CFFI):
        return compute_speedup(workload.metric, result[ours], result[other])

    def format_speedup(other, ours=LLAMA_CFFI):
        return f"{get_speedup(other, ours):.2f}x" if {other, ours} <= result.keys() else ""

    def find(name):
        return next((each for each in result if each.split()[0] == name), None)

    own_names = (LLAMA_CFFI, LLAMA_CFFI_SERVER, BASELINE, BARE_LOOP)
    peers = [each for each in result if each.split()[0] not in own_names]
    best_peer = min(peers, key=get_speedup, default=None)
    return [
        *(workload.title, _format_metric(workload, result[LLAMA_CFFI])),
        *(format_speedup(best_peer), f"`{best_peer}`" if best_peer else ""),
        format_speedup(best_peer, LLAMA_CFFI_SERVER),
        *(format_speedup(find(name)) for name in (LLAMA_CPP, BARE_LOOP, BASELINE)),
    ]


def format_details(results):
    header = ["Workload", "Implementation", "Result", "Output size", "First token p99, ms"]
    header += ["Between tokens p99, ms", "Host, µs per token", "Start-up, s", "Peak RSS, MiB"]
    rows = []
    for name, result in results.items():
        workload = WORKLOADS[name]
        for implementation, rounds in result.items():
            output_size = median(m["output_size"] for m in rounds)
            counts_tokens = workload.metric == "tokens/s"
            rows.append(
                [
                    *(name, f"`{implementation}`", _format_metric(workload, rounds)),
                    f"{output_size:,.0f}",
                    _format_median(rounds, "first_token_p99", 1e3),
                    _format_median(rounds, "inter_token_p99", 1e3),
                    _format_median(rounds, "host_seconds", 1e6 / output_size)
                    if counts_tokens
                    else "",
                    _format_median(rounds, "startup_seconds"),
                    _format_median(rounds, "peak_rss", 2**-20),
                ]
            )
    return _format_table(header, rows)


def format_measurement(workload, measurement):
    return _format_metric(workload, [measurement])


def _format_metric(workload, rounds):
    return f"{_format_number(median(map(_METRICS[workload.metric], rounds)))} {workload.metric}"


def _format_median(rounds, key, scale=1):
    values = [measurement[key] for measurement in rounds]
    return "" if None in values else _format_number(scale * median(values))


def _format_number(value):
    return f"{value:,.0f}" if abs(value) >= 99.5 else f"{value:.3g}"


def _format_table(header, rows):
    """Omit the columns that are empty."""
    columns = [index for index in range(len(header)) if any(row[index] for row in rows)]
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "".join(f"| {' | '.join(line[index] for index in columns)} |\n" for line in lines)
