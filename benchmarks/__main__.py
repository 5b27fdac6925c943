"""Run each workload's implementations in turn, each in a new process, and print the tables."""

import argparse
import compileall
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import llama_cffi
from benchmarks import inputs, models, peers, report
from benchmarks.worker import IMPLEMENTATIONS
from benchmarks.workloads import BASELINE, GROUPS, LLAMA_CFFI, LLAMA_CPP, LLAMA_SERVER, WORKLOADS
from build_support import ROOT
from build_support.source import SERVER_BUILD_PATHS, fetch_pinned_tree
from llama_cffi._native import BUILD
from llama_cffi.atomic_files import write_atomically
from llama_cffi.cpus import count_usable_cpus
from tests.models import MINILM, SMOL_360M, get_checkpoint

_IS_GPU_BUILD = BUILD["backend"] != "cpu"
_WORKER_TIMEOUT_SECONDS = 900


def select_implementations(workload, options):
    if options.only:
        return options.only
    default_peers = (_IS_GPU_BUILD and workload.gpu_peers) or workload.peers
    names = [LLAMA_CFFI, *([BASELINE] if options.baseline else []), *workload.variants]
    names += [*default_peers, *options.add]
    # llama-cpp-python loads the CPU-only llama-server's libraries.
    skipped = {*options.skip, *([LLAMA_CPP] if _IS_GPU_BUILD else [])}
    return [name for name in dict.fromkeys(names) if not {name, name.split()[0]} & skipped]


def build_worker_config(workload_name, implementation, options):
    """Fetch or build what the worker needs, and return its configuration."""
    workload, name = WORKLOADS[workload_name], implementation.split()[0]
    config = {
        "workload": workload_name,
        "implementation": implementation,
        "threads": options.threads,
        "model": models.get_model_path(options.model or workload.model),
        "draft_model": workload.draft_model and models.get_model_path(workload.draft_model),
        "smoke": options.smoke,
        "baseline": options.baseline and options.baseline.resolve(),
    }
    if name == LLAMA_SERVER and (_IS_GPU_BUILD or options.source):
        source_tree = options.source or fetch_pinned_tree(SERVER_BUILD_PATHS)
        config["server"] = peers.build_linked_llama_server(source_tree.resolve())
    elif name in (LLAMA_SERVER, LLAMA_CPP):
        config["server"] = peers.build_llama_server()
    if name in (LLAMA_CPP, "onnxruntime"):
        config["python_peers"] = peers.install_python_peers()
    if name in ("tokenizers", "onnxruntime"):
        config["checkpoint"] = get_checkpoint(MINILM if workload.task == "embed" else SMOL_360M)
    if name == "onnxruntime":
        config["onnx_model"] = models.get_onnx_embedding_model()
    return config


def run_worker(config):
    """Return the measurement, or None if the worker failed. Its errors go to standard error."""
    command = [sys.executable, "-m", "benchmarks.worker", json.dumps(config, default=str)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as worker:
        try:
            output, _ = worker.communicate(timeout=_WORKER_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            worker.terminate()
            return None
    return None if worker.returncode else json.loads(output.splitlines()[-1])


def measure(config, case_index):
    with tempfile.TemporaryDirectory() as directory:
        config = config | {"case_index": case_index, "state_directory": directory}
        has_disk_cache = config["implementation"].split()[0] == LLAMA_CFFI
        if WORKLOADS[config["workload"]].restarts and has_disk_cache:
            run_worker(config | {"is_first_start": True})
        return run_worker(config | {"is_first_start": False})


def run_rounds(configs, options):
    """Return the measurements by workload and implementation, and the number of failures."""
    # pip has byte-compiled the peers, so do the same for a fair start-up time.
    compileall.compile_dir(Path(llama_cffi.__file__).parent, quiet=1)
    results, failure_count = {}, 0
    cases = inputs.TUNING_CASES if options.tuning else inputs.HELD_OUT_CASES
    for round_index in range(options.rounds):
        # Alternate the order, so that no implementation always runs after the same one.
        for config in configs[:: -1 if round_index % 2 else 1]:
            name, implementation, outcome = config["workload"], config["implementation"], "FAILED"
            if measurement := measure(config, cases[round_index % len(cases)]):
                results.setdefault(name, {}).setdefault(implementation, []).append(measurement)
                outcome = report.format_measurement(WORKLOADS[name], measurement)
            else:
                failure_count += 1
            print(f"{name:17}{implementation:32}{outcome}", file=sys.stderr)
            if options.save:
                write_atomically(options.save, [json.dumps(results).encode()])
    return results, failure_count


def parse_implementation(text):
    if not text.split() or text.split()[0] not in IMPLEMENTATIONS:
        raise argparse.ArgumentTypeError(
            f"expected one of {', '.join(IMPLEMENTATIONS)}, then flags"
        )
    return text


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name}: {' '.join(group)}" for name, group in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_option = parser.add_argument
    add_option("names", nargs="*", choices=[*GROUPS, *WORKLOADS], metavar="WORKLOAD_OR_GROUP")
    add_option("--rounds", type=int, default=1, help="each uses another input; default 1")
    add_option("--tuning", action="store_true", help="use the tuning inputs, not the held-out ones")
    add_option(
        "--model", help=f"replace each workload's: {', '.join(models.MODEL_NAMES)} or a file"
    )
    add_option("--threads", type=int, default=count_usable_cpus(), help="default: one per core")
    add_option("--smoke", action="store_true", help="truncate the requests, to test the set-up")
    repeated = {"action": "append", "default": [], "type": parse_implementation, "metavar": "NAME"}
    add_option("--add", **repeated, help="also run this, such as 'llama_cffi parallel=256'")
    add_option("--skip", **repeated, help="do not run this")
    add_option("--only", **repeated, help="run nothing but this")
    add_option("--baseline", type=Path, help="also run llama_cffi from this built checkout")
    add_option("--source", type=Path, help="link this llama.cpp's llama-server to our libraries")
    add_option("--out", type=Path, help="also write the tables to this file")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--prepare", action="store_true", help="only fetch and build what is needed")
    mode.add_argument("--save", type=Path, metavar="JSON", help="write the measurements here")
    mode.add_argument("--load", type=Path, metavar="JSON", help="report on saved measurements")
    options = parser.parse_args()
    if options.only and (options.add or options.skip):
        parser.error("--only cannot be combined with --add or --skip")
    if options.baseline and not (options.baseline / "llama_cffi").is_dir():
        parser.error(f"--baseline: {options.baseline} has no llama_cffi directory")
    if not options.baseline and BASELINE in (n.split()[0] for n in (*options.only, *options.add)):
        parser.error("the baseline implementation requires --baseline")
    return options


def main():
    options = parse_arguments()
    selected = [name for each in options.names or GROUPS for name in GROUPS.get(each, [each])]
    if options.load:
        saved, failure_count = json.loads(options.load.read_bytes()), 0
        results = {name: saved[name] for name in selected if name in saved}
    else:
        configs = [
            build_worker_config(name, implementation, options)
            for name in dict.fromkeys(selected)
            for implementation in select_implementations(WORKLOADS[name], options)
        ]
        if options.prepare:
            return
        results, failure_count = run_rounds(configs, options)
    print(tables := f"{report.format_summary(results)}\n{report.format_details(results)}")
    if options.out:
        write_atomically(options.out, [tables.encode()])
    if failure_count:
        sys.exit(f"{failure_count} measurements failed; their errors are above")


main()
