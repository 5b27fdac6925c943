"""llama.cpp's chat templates, and tiny models whose vocabularies contain their markers."""

import json
import re
from unittest import mock

import gguf

from build_support.source import fetch_pinned_tree
from llama_cffi import Sampling
from llama_cffi.chat.special_tokens import SpecialTokenIndex
from tests.forcing import ForcedOutputSampler, encode_byte_tokens
from tests.models import tiny, write_tiny_model

TEMPLATE_DIRECTORY = fetch_pinned_tree() / "models" / "templates"
TEMPLATE_NAMES = sorted(path.stem for path in TEMPLATE_DIRECTORY.glob("*.jinja"))
QWEN2, QWEN3, QWEN35 = "Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3.5-4B"
LLAMA3 = "meta-llama-Llama-3.1-8B-Instruct"
MISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
MISTRAL_SMALL, GLM = "Mistral-Small-3.2-24B-Instruct-2506", "GLM-4.7-Flash"
GEMMA, DEEPSEEK = "google-gemma-4-31B-it", "deepseek-ai-DeepSeek-V3.1"
GPT_OSS, R1 = "openai-gpt-oss-120b", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"

_MARKER = re.compile(
    r"<\|[\w|]+>|<\w+\|>|<\|\"\|>|<\uff5c[\w▁]+\uff5c>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|tool_response)>|<(?:start|end)_of_turn>"
)
HELLO_MESSAGES = [{"role": "user", "content": "Hello"}]


def read_template(name):
    return (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text()


def find_markers(*names):
    extra = ["<|im_start|>", "<|im_end|>"]
    return sorted(
        {*extra, *(marker for name in names for marker in _MARKER.findall(read_template(name)))}
    )


def write_model_with_markers(markers, path, kind="llama", **metadata):
    defaults = {"tokenizer.ggml.add_space_prefix": False, f"{kind}.context_length": 32768}
    with mock.patch.dict(tiny._TOKEN_TYPES, dict.fromkeys(markers, gguf.TokenType.CONTROL)):
        return write_tiny_model(kind, path, metadata=defaults | metadata)


def make_tool(name, description="Does it.", **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def make_call(name, call_id, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}


class ForcedTextSampler(ForcedOutputSampler):
    """Forces `text` one byte token at a time, and each marker as one token."""

    def __init__(self, model, text):
        self.special_tokens = SpecialTokenIndex(model.tokenizer)
        super().__init__(
            token_id
            for data, token in self.special_tokens.split_markup(text)
            for token_id in ([token] if token >= 0 else encode_byte_tokens(data))
        )

    def start(self, setup):
        self.end = min(setup.tokenizer.end_tokens)

    def accept(self, token):
        # A grammar may force a multi-byte token.
        is_marker = self.special_tokens.get_annotation(token) >= 0
        del self.remaining[: 1 if is_marker else len(self.special_tokens.tokenizer.piece(token))]


class ForcedTextPrefixSampler(ForcedTextSampler):
    """Forces `text`, then leaves the logits unchanged."""

    def apply(self, candidates):
        if self.remaining:
            super().apply(candidates)


def make_random_sampling(seed):
    return Sampling(seed=seed, temperature=1, top_k=0, top_p=1, min_p=0)


def merge_chunks(chunks):
    """Return reasoning, text and (name, arguments) pairs, merged as by an OpenAI client."""
    calls = []
    for delta in (delta for chunk in chunks for delta in chunk.tool_calls):
        if "id" in delta:
            assert delta["index"] == len(calls)
            calls.append([delta["function"]["name"], ""])
        else:
            assert "name" not in delta["function"]
        calls[delta["index"]][1] += delta["function"]["arguments"]
    reasoning = "".join(chunk.reasoning for chunk in chunks)
    return reasoning, "".join(chunk.text for chunk in chunks), [tuple(call) for call in calls]


def summarize_reply(reply):
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in reply.tool_calls]
    return reply.reasoning, reply.text, calls
