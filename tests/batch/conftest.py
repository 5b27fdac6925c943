import json

import pytest
from click.testing import CliRunner

from llama_cffi.cli import main
from tests.models import write_tiny_model
from tests.server.harness import CHATML


@pytest.fixture(scope="session")
def multipurpose_model_path(tmp_path_factory):
    """A tiny model that generates, chats and embeds."""
    metadata = {"tokenizer.chat_template": CHATML, "llama.pooling_type": 1}
    return write_tiny_model(
        "llama", tmp_path_factory.mktemp("batch") / "model.gguf", metadata=metadata
    )


class JobRunner:
    def __init__(self, directory, model):
        self.source, self.output = directory / "in.jsonl", directory / "out.jsonl"
        self.model = model
        self.generation_flags = ["-n4", "--temperature=0"]

    def write_input(self, *lines):
        """Write the input file. Each line is a JSON value or raw bytes."""
        serialized = [
            line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines
        ]
        self.source.write_bytes(b"".join(line + b"\n" for line in serialized))
        return self

    def build_arguments(self, *flags):
        common_flags = ["-m", self.model, "--threads=1", *self.generation_flags]
        return list(map(str, ["batch", self.source, self.output, *common_flags, *flags]))

    def run(self, *flags):
        return CliRunner().invoke(main, self.build_arguments(*flags), catch_exceptions=False)

    def run_and_read_records(self, *flags, status=0):
        outcome = self.run(*flags)
        assert (outcome.exit_code, outcome.stdout) == (status, ""), outcome.stderr
        return self.read_records()

    def read_records(self):
        return list(map(json.loads, self.output.read_text("utf-8").splitlines()))

    def run_and_read_error(self, *flags):
        """Return the error message of a run that must fail and leave the output unchanged."""
        before = self.output.read_bytes() if self.output.is_file() else b""
        outcome = self.run(*flags)
        assert outcome.exit_code in (1, 2)
        assert (self.output.read_bytes() if self.output.is_file() else b"") == before
        (line,) = outcome.stderr.splitlines()
        return line


@pytest.fixture
def job(tmp_path, multipurpose_model_path):
    return JobRunner(tmp_path, multipurpose_model_path)
