"""Device options on every build, with or without a GPU."""

import pytest
from click.testing import CliRunner

from llama_cffi import ArgumentError, ArgumentTypeError, Model, system_info
from llama_cffi._native import rpc
from llama_cffi.cli import main
from tests.reference import assert_close, compute_reference_logits, make_random_tokens


def test_info_lists_each_device_with_its_memory():
    output = CliRunner().invoke(main, ["info"]).output
    devices = system_info().devices
    assert "CPU" in [device.name for device in devices]
    for device in devices:
        assert device.free_bytes > 0
        assert f"{device.name}: {device.description}" in output
        assert f"of {device.total_bytes / 2**30:.1f} GiB free" in output


@pytest.mark.parametrize("devices", [["CPU"], ["cpu"], []], ids=str)
def test_the_cpu_can_be_selected(load_with_buffer_sizes, tiny, devices):
    model, sizes = load_with_buffer_sizes(tiny(), devices=devices)
    assert model.devices == ("CPU",)
    assert sizes
    assert all(name.startswith(("CPU", "AMX")) for name in sizes)


@pytest.mark.parametrize("layers", [True, 2])
def test_cpu_experts_changes_nothing_on_the_cpu(load, moe, layers):
    tokens = make_random_tokens(8)
    expected = compute_reference_logits(load(moe, devices=["CPU"]), tokens)
    assert_close(
        compute_reference_logits(load(moe, devices=["CPU"], cpu_experts=layers), tokens), expected
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"devices": ["TPU7"]},
            ArgumentError,
            "devices contains 'TPU7', but .* detects only .*CPU",
        ),
        ({"draft_devices": ["TPU7"]}, ArgumentError, "draft_devices contains 'TPU7'"),
        ({"mmproj_device": "TPU7"}, ArgumentError, "mmproj_device contains 'TPU7'"),
        ({"devices": "CPU"}, ArgumentTypeError, "a list of device names"),
        ({"devices": [0]}, ArgumentTypeError, "each of devices must be a string"),
        ({"devices": ["CPU", "cpu"]}, ArgumentError, "same entry twice"),
        ({"devices": ["CPU"], "gpu_layers": 2}, ArgumentError, "devices and rpc select none"),
        ({"cpu_experts": -1}, ArgumentError, "at least 0"),
        ({"cpu_experts": 10**6}, ArgumentError, "at most 1024"),
        ({"cpu_experts": "all"}, ArgumentTypeError, "an integer"),
        ({"rpc": "127.0.0.1:1"}, ArgumentTypeError, "a list of addresses"),
        ({"rpc": [f"127.0.0.1:{n}" for n in range(1, 17)]}, ArgumentError, "at most 15"),
        *(
            ({"rpc": [address]}, ArgumentError, "a host name or IPv4 address and a port")
            for address in (
                *("", "localhost", ":1", "localhost:", "localhost:0", "localhost:65536"),
                *("localhost:1x", "[::1]:1", "tcp://localhost:1", "localhost:1,localhost:2"),
            )
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_options_are_rejected(load, tiny, options, error, message):
    with pytest.raises(error, match=message):
        load(tiny(), **options)


@pytest.mark.skipif(rpc.is_built(), reason="this build has RPC")
def test_rpc_is_rejected_by_a_build_without_it(load, tiny):
    with pytest.raises(ArgumentError, match=r"no RPC backend.*-DGGML_RPC=ON"):
        load(tiny(), rpc=["127.0.0.1:1"])
    result = CliRunner().invoke(main, ["rpc-server"])
    assert (result.exit_code, "-DGGML_RPC=ON" in result.output) == (1, True)


FLAGS = "--device a --device b --rpc h:1 --cpu-experts all --tensor-split 3,1 --cache-type-k q8_0"
OPTIONS = {
    "devices": ("a", "b"),
    "rpc": ("h:1",),
    "cpu_experts": True,
    "tensor_split": [3, 1],
    "cache_type_k": "q8_0",
}


def test_flags_reach_the_model(monkeypatch):
    def record_options(model, source, **options):
        calls.append(options)
        raise ArgumentError("stop before loading")

    calls = []
    monkeypatch.setattr(Model, "__init__", record_options)
    CliRunner().invoke(main, ["predict", *FLAGS.split(), "text"])
    CliRunner().invoke(main, ["predict", "--cpu-experts", "2", "--gpu-layers", "0", "text"])
    assert calls == [OPTIONS, {"cpu_experts": 2, "gpu_layers": 0}]


def test_flags_reach_the_server(monkeypatch):
    pytest.importorskip("fastapi")
    calls = []
    monkeypatch.setattr(
        "llama_cffi.server.runner.run_server", lambda first, *_: calls.append(first)
    )
    CliRunner().invoke(main, ["serve", *FLAGS.split()])
    assert [settings.load_options for settings in calls] == [OPTIONS]


@pytest.mark.parametrize("flags", ["--cpu-experts some", "--tensor-split 1,x"])
def test_invalid_flags_are_rejected(flags):
    result = CliRunner().invoke(main, ["predict", *flags.split(), "text"])
    assert (result.exit_code, flags.split()[0] in result.output) == (2, True)
