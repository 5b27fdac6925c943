"""The examples in docs/gpus.md that need a GPU or RPC servers."""

import shutil

import pytest

from tests.subprocesses import PROJECT_ROOT
from tests.test_docs import extract_code_blocks, scratch  # noqa: F401


@pytest.fixture
def run_blocks(scratch, tiny, moe):  # noqa: F811
    shutil.copy(tiny(), scratch / "model.gguf")
    shutil.copy(moe, scratch / "moe.gguf")

    def run(kind, replacements=()):
        code = "\n".join(extract_code_blocks(PROJECT_ROOT / "docs" / "gpus.md", f"python {kind}"))
        for old, new in replacements:
            assert old in code
            code = code.replace(old, new)
        assert code
        exec(compile(code, "gpus.md", "exec"), {})

    return run


@pytest.mark.gpu
def test_gpu_blocks(run_blocks, capsys, gpu):
    run_blocks("gpu")
    assert gpu.name in capsys.readouterr().out


@pytest.mark.rpc
def test_rpc_blocks(run_blocks, capsys, servers):
    run_blocks("rpc", zip(["10.0.0.2:50052", "10.0.0.3:50052"], servers, strict=True))
    assert servers[1] in capsys.readouterr().out
