import pytest
from click.testing import CliRunner

from llama_cffi import LlamaError
from llama_cffi.cli.tokens import check_tokenizer, decode, encode
from tests.models import SMOL_135M, get_checkpoint
from tests.tokenizer.vocabularies import get_vocabulary_path

SPM = get_vocabulary_path("llama-spm")


def run_command(command, *arguments, **options):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False, **options)


def test_encode_and_decode_round_trip():
    assert (
        run_command(encode, "-m", SPM, "--add-special", "Hello", "world").output == "1 15043 3186\n"
    )
    assert run_command(decode, "-m", SPM, "--no-special", 1, 15043, 3186).output == "Hello world\n"
    ids = run_command(encode, "-m", SPM, input=" a\n🦊").output
    assert run_command(decode, "-m", SPM, input=ids).output == " a\n🦊\n"


def test_show_delimits_and_colors_the_pieces():
    assert (
        run_command(encode, "-m", SPM, "--show", "Hi\n🦊").output
        == r" Hi|\n|\xf0|\x9f|\xa6|\x8a" + "\n"
    )
    assert run_command(encode, "-m", SPM, "--show", "a b", color=True).output.count("\x1b[0m") == 2


@pytest.mark.parametrize(("word", "message"), [("x", "not a token id"), ("32000", "ids run from")])
def test_decode_refuses_bad_ids(word, message):
    with pytest.raises(LlamaError, match=message):
        run_command(decode, "-m", SPM, word)


def test_check_tokenizer_passes_a_good_file(smol_path):
    result = run_command(
        check_tokenizer, smol_path, "--reference", get_checkpoint(SMOL_135M), "--examples", 20
    )
    assert result.exit_code == 0
    assert result.output.count(": ok\n") == 4
    assert "no token for the bytes 04" in result.output


def test_check_tokenizer_prints_the_shrunk_counterexample():
    result = run_command(
        check_tokenizer, SPM, "--reference", get_vocabulary_path("gpt-2"), "--examples", 20
    )
    assert result.exit_code == 1
    assert "agreement: FAILED: 'A' encodes to [319], but the reference gives [32]" in result.output


def test_check_tokenizer_refuses_a_bad_reference():
    with pytest.raises(LlamaError, match="cannot load"):
        run_command(check_tokenizer, SPM, "--reference", __file__)
