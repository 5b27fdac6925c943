"""Counting tokens with `tokenizers` 0.23, which Transformers requires, and with 1.0."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from llama_cffi import LoadError
from tests.models import SMOL_135M, get_checkpoint
from tests.subprocesses import run_python

PROMPT = "🦙 one two three four"  # the emoji is three tokens
PROMPTS_BY_LIMIT = {3: " two three four", 6: " one two three four", 7: PROMPT}


@pytest.fixture(scope="module")
def model_name(tmp_path_factory):
    """Return a directory whose tokenizer.json enables truncation and padding."""
    checkpoint, directory = get_checkpoint(SMOL_135M), tmp_path_factory.mktemp("tokenizer")
    shutil.copy(checkpoint / "tokenizer_config.json", directory)
    definition = json.loads((checkpoint / "tokenizer.json").read_bytes())
    definition["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    definition["padding"] = {"strategy": {"Fixed": 32}, "direction": "Right", "pad_id": 0}
    definition["padding"] |= {"pad_type_id": 0, "pad_token": "<|endoftext|>"}
    (directory / "tokenizer.json").write_text(json.dumps(definition))
    return str(directory)


@pytest.mark.parametrize(("limit", "token_count"), [(3, 3), (6, 4), (7, 7)])
def test_a_named_tokenizer_truncates_the_prompt(ask, mock_server, model_name, limit, token_count):
    mock_server.tokenize_status = 500
    answer, request = ask({"model_name": model_name, "max_input_tokens": limit}, full_prompt=PROMPT)
    assert (request["inputs"], answer.prompt_tokens) == (PROMPTS_BY_LIMIT[limit], token_count)


def test_the_eos_text_is_the_default_stop(ask, model_name):
    options = {"model_name": model_name}
    assert ask(options, "Q")[1]["parameters"]["stop"] == ["<|im_end|>"]
    options["stop_sequences"] = ["x"]
    assert ask(options, "Q")[1]["parameters"]["stop"] == ["x"]
    assert ask(options, "Q", stop_sequences=["y"])[1]["parameters"]["stop"] == ["y"]
    assert ask(options, "Q", stop_sequences=[])[1]["parameters"]["stop"] == ["<|im_end|>"]


def test_a_directory_without_a_tokenizer_raises(ask, tmp_path):
    with pytest.raises(LoadError, match=r"no tokenizer\.json"):
        ask({"model_name": str(tmp_path)}, "Q")


def test_the_client_and_check_tokenizer_work_with_version_1(mock_server, model_name, smol_path):
    code = f"""
import sys
import_directory, url, model_name, model = sys.argv[1:]
sys.path.insert(0, import_directory)
import tokenizers
from llama_cffi.cli import main
from llama_cffi.client import TextGenClient

print(tokenizers.__version__)
for limit in {list(PROMPTS_BY_LIMIT)}:
    with TextGenClient(url, model_name=model_name, max_input_tokens=limit) as client:
        client.ask(full_prompt={PROMPT!a}, stream=False)
main(["check-tokenizer", model, "--reference", model_name, "--examples=5"])
"""
    mock_server.tokenize_status = 500
    import_directory = Path(sys.prefix, "latest-tokenizers")
    output = run_python(code, import_directory, mock_server.url, model_name, smol_path)
    assert output.startswith("1.")
    assert output.endswith("agreement: ok")
    assert [request["inputs"] for request in mock_server.requests] == [*PROMPTS_BY_LIMIT.values()]
