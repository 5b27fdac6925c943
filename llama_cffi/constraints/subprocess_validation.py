"""Validates a grammar in a worker process, under a CPU time limit.

llguidance bounds most of its work, but not the intersection of regexes.
"""

from pathlib import Path

from llama_cffi.constraints import guidance
from llama_cffi.errors import GrammarError
from llama_cffi.isolation import WorkerError, WorkerProcess

MAX_COMPILE_CPU_SECONDS = 2.0

_JOB = Path(__file__).with_name("validation_job.py")


class SubprocessGrammarValidator:
    """Validates the grammars of one schema, which share one CPU time budget."""

    def __init__(self) -> None:
        self._remaining_cpu_seconds = MAX_COMPILE_CPU_SECONDS

    def get_grammar_error(self, grammar: str) -> str | None:
        """Return what `guidance.get_grammar_error` does, or raise GrammarError on a timeout."""
        try:
            with WorkerProcess(_JOB) as worker:
                messages, cpu_seconds = worker.call_worker(
                    (grammar, guidance.PARSER_LIMITS),
                    cpu_seconds=max(self._remaining_cpu_seconds, 1e-3),
                    stack_bytes=guidance.STACK_BYTES,
                )
        except WorkerError as error:
            if error.cause != "time":
                raise GrammarError(f"the schema validation process failed: {error}") from None
            raise GrammarError(
                f"schema compilation exceeded {MAX_COMPILE_CPU_SECONDS:g} s of CPU time while "
                "intersecting 'pattern' or 'patternProperties' regexes"
            ) from None
        self._remaining_cpu_seconds -= cpu_seconds
        return guidance.format_error_message(messages[0]) if messages else None
