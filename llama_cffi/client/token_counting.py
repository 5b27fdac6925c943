"""Tokenizes a prompt on the client, or through the server's `/tokenize` route."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from llama_cffi.client.connection import TgiConnection
from llama_cffi.client.hf_tokenizer import load_tokenizer_json
from llama_cffi.errors import DownloadError, LoadError
from llama_cffi.platforms.threads import lazy_import_lock


@dataclass(frozen=True)
class TokenizedPrompt:
    token_count: int  # includes added special tokens, such as BOS
    # Maps n to the number of characters in the text's first n tokens, not counting added ones.
    get_prefix_length: Callable[[int], int]


class ClientTokenizer(Protocol):
    eos_text: str | None

    def tokenize(self, text: str) -> TokenizedPrompt: ...


def create_tokenizer(model_name: str | None, connection: TgiConnection) -> ClientTokenizer:
    """Return `model_name`'s tokenizer if `tokenizers` is installed, else the server's."""
    if model_name and find_spec("tokenizers"):
        return HubTokenizer(model_name)
    return ServerTokenizer(connection)


class ServerTokenizer:
    eos_text: str | None = None  # TGI does not report its EOS token, but always stops at it

    def __init__(self, connection: TgiConnection) -> None:
        self._connection = connection

    def tokenize(self, text: str) -> TokenizedPrompt:
        end_offsets = self._connection.fetch_token_end_offsets(text)

        def get_prefix_length(token_count: int) -> int:
            # An added token has offset 0. A token can end inside a character, which then counts.
            byte_count = max(list(filter(None, end_offsets))[:token_count], default=0)
            return len(text.encode()[:byte_count].decode(errors="replace"))

        return TokenizedPrompt(len(end_offsets), get_prefix_length)


class HubTokenizer:
    """The tokenizer of a Hub repository, or of a local directory with the same layout."""

    def __init__(self, model_name: str) -> None:
        try:
            path = _find_file(model_name, "tokenizer.json")
            if path is None:
                raise FileNotFoundError("it has no tokenizer.json")
            self._tokenizer = load_tokenizer_json(path)
            self.eos_text = _read_eos_text(model_name)
        except Exception as error:  # tokenizers 0.23 raises plain Exception
            reason = str(error).strip().partition("\n")[0]
            raise LoadError(
                f"cannot load the tokenizer of model_name={model_name!r} ({reason}); "
                "omit model_name to count tokens on the server"
            ) from error

    def tokenize(self, text: str) -> TokenizedPrompt:
        def get_prefix_length(token_count: int) -> int:
            # tokenizers 1.0 reports no offsets, so the prefix is measured by decoding it.
            tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
            if token_count >= len(tokens):
                return len(text)
            return len(self._tokenizer.decode(tokens[:token_count], skip_special_tokens=False))

        return TokenizedPrompt(len(self._tokenizer.encode(text)), get_prefix_length)


def _read_eos_text(model_name: str) -> str | None:
    for filename in ("tokenizer_config.json", "special_tokens_map.json"):
        path = _find_file(model_name, filename)
        if token := path and json.loads(path.read_bytes()).get("eos_token"):
            return str(token["content"] if isinstance(token, dict) else token)
    return None


def _find_file(model_name: str, filename: str) -> Path | None:
    """Return the file's path in a local directory, or download it from the Hub."""
    if (directory := Path(model_name).expanduser()).is_dir():
        return directory / filename if (directory / filename).is_file() else None

    with lazy_import_lock:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import RemoteEntryNotFoundError

        from llama_cffi.sources.hub_client import clamp_client_timeouts, describe_client_error
        from llama_cffi.sources.transfer import is_offline

    clamp_client_timeouts()
    try:
        return Path(hf_hub_download(model_name, filename, local_files_only=is_offline()))
    except RemoteEntryNotFoundError:
        return None
    except OSError as error:
        raise DownloadError(describe_client_error(error)) from error
