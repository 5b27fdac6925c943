"""The job that `subprocess_validation` runs in a worker process."""

import time
from typing import Any

from llguidance import LLMatcher, LLParserLimits


def handle_request(request: tuple[str, dict[str, Any]]) -> tuple[list[str], float]:
    """Return llguidance's errors and warnings for a grammar, and the CPU seconds used."""
    grammar, limits = request
    start_time = time.thread_time()
    _, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LLParserLimits(**limits))
    return messages, time.thread_time() - start_time
