"""Quantization matches the gguf package, and writes its output atomically."""

import io
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

from llama_cffi import ArgumentError, LoadError, sources
from llama_cffi.cli import main
from llama_cffi.quantizing import quantize
from tests.reference import compute_reference_logits
from tests.subprocesses import run_python


def test_weights_match_the_gguf_quantizer(tiny, tmp_path, load, model):
    fractions = []
    output = quantize(tiny(), tmp_path / "out.gguf", "q8_0", threads=1, progress=fractions.append)
    before, after = ({t.name: t for t in gguf.GGUFReader(p).tensors} for p in (tiny(), output))
    expected = gguf.quantize(before["blk.0.ffn_up.weight"].data, gguf.GGMLQuantizationType.Q8_0)
    assert np.array_equal(after["blk.0.ffn_up.weight"].data, expected)
    assert fractions == pytest.approx(np.linspace(0, 1, len(before) + 1))
    logits = [compute_reference_logits(each, [5]) for each in (load(output), model)]
    assert np.corrcoef(*logits)[0, 1] > 0.99


def test_every_source_matches_the_command(shards, tiny, tmp_path, load):
    result = CliRunner().invoke(main, ["quantize", str(tiny()), str(tmp_path / "a"), "Q4_0"])
    assert result.exit_code == 0
    expected = compute_reference_logits(load(tmp_path / "a"), [5])
    for source in (shards[0], [io.BytesIO(path.read_bytes()) for path in shards]):
        output = quantize(source, tmp_path / "b", "Q4_0", overwrite=True, threads=1)
        assert np.array_equal(compute_reference_logits(load(output), [5]), expected)
        assert sources.inspect(output).metadata["general.file_type"] == 2


def test_failure_leaves_no_files(tiny, model_bytes, tmp_path):
    def raise_interrupt(fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    quantized, output = quantize(tiny(), tmp_path / "done", "Q8_0", threads=1), tmp_path / "out"
    for arguments, options, error, message in [
        ((tiny(), output), {"progress": raise_interrupt}, KeyboardInterrupt, None),
        ((tiny(), quantized), {}, ArgumentError, "exists"),
        ((tiny(), output, "Q9"), {}, ArgumentError, "q4_k_m"),
        ((tiny(), output / "deeper"), {}, LoadError, "No such file"),
        ((quantized, output, "Q4_0"), {}, LoadError, "already quantized"),
        ((model_bytes[:-99], output), {}, LoadError, "truncated"),
    ]:
        with pytest.raises(error, match=message):
            quantize(*arguments, threads=1, **options)
        assert list(tmp_path.iterdir()) == [quantized]


def test_next_run_removes_the_files_of_a_killed_run(tiny, tmp_path):
    code = (
        "import signal, sys; from llama_cffi import quantize\n"
        "quantize(*sys.argv[1:], threads=1, progress=lambda _: signal.raise_signal(signal.SIGKILL))"
    )
    child = subprocess.run([sys.executable, "-c", code, tiny(), tmp_path / "killed"])
    assert (child.returncode, len(list(tmp_path.glob("*.partial")))) == (-signal.SIGKILL, 1)
    output = quantize(tiny(), tmp_path / "out", "Q8_0", threads=1)
    assert list(tmp_path.iterdir()) == [output]


def test_only_the_named_output_is_overwritten(tiny, tmp_path):
    output, link = tmp_path / "out", tmp_path / "link"
    with pytest.raises(ArgumentError, match="exists"):
        quantize(tiny(), output, "Q8_0", threads=1, progress=lambda _: output.write_text("other"))
    link.symlink_to(output)
    quantize(tiny(), link, "Q8_0", threads=1, overwrite=True)
    assert (output.read_text(), link.read_bytes()[:4]) == ("other", b"GGUF")


def test_full_disk_is_an_error(tiny, tmp_path):
    code = """
        import resource, sys
        from llama_cffi import LoadError
        from llama_cffi.quantizing import quantize
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        try:
            quantize(*sys.argv[1:], "Q8_0", threads=1)
        except LoadError as error:
            print(error)
    """
    assert "the disk is full" in run_python(code, tiny(), tmp_path / "out")
    assert list(tmp_path.iterdir()) == []
