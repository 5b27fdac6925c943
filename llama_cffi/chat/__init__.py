"""Chat completion: templates, reasoning and tool calls."""

from llama_cffi.chat.messages import Message
from llama_cffi.chat.options import ChatOptions
from llama_cffi.chat.processor import ChatProcessor
from llama_cffi.chat.results import ChatChunk, ChatCompletion
from llama_cffi.chat.streaming import ChatStream

__all__ = ["ChatChunk", "ChatCompletion", "ChatOptions", "ChatProcessor", "ChatStream", "Message"]
