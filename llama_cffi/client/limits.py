"""Truncates a prompt and caps `max_new_tokens` to fit the model's token limits."""

from dataclasses import dataclass, field

from llama_cffi import checks
from llama_cffi.client.token_counting import ClientTokenizer
from llama_cffi.errors import ArgumentError

_USABLE_PERCENT = 95  # a margin, because the server's token count may differ from the client's


@dataclass
class FittedRequest:
    prompt: str
    max_new_tokens: int | None
    prompt_token_count: int | None = None  # None if there was no limit, and so no tokenizing
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TokenLimits:
    max_tokens: int | None
    max_input_tokens: int | None

    def __post_init__(self) -> None:
        for name, minimum in (("max_tokens", 2), ("max_input_tokens", 1)):
            if (value := getattr(self, name)) is not None:
                checks.require_integer(name, value, minimum)

    def fit_request(
        self,
        tokenizer: ClientTokenizer,
        prompt: str,
        max_new_tokens: int | None,
        truncate: int | None,
    ) -> FittedRequest:
        """Apply the limits. `truncate` is the number of prompt tokens that the server keeps."""
        prompt_limits = list(
            filter(None, [self.max_input_tokens, self.max_tokens and self.max_tokens - 1])
        )
        if not prompt_limits:
            return FittedRequest(prompt, max_new_tokens)
        warnings = []
        prompt, original_count, token_count = _truncate_left(tokenizer, prompt, min(prompt_limits))
        if token_count < original_count:
            warnings.append(
                f"The prompt had {original_count} tokens, "
                f"and only its last {token_count} were sent."
            )
        token_count = min(token_count, truncate or token_count)
        if self.max_tokens:
            capacity = max(1, self.max_tokens * _USABLE_PERCENT // 100 - token_count)
            if max_new_tokens and max_new_tokens > capacity:
                warnings.append(f"max_new_tokens was lowered from {max_new_tokens} to {capacity}.")
            max_new_tokens = min(max_new_tokens or capacity, capacity)
        return FittedRequest(prompt, max_new_tokens, token_count, warnings)


def _truncate_left(tokenizer: ClientTokenizer, text: str, limit: int) -> tuple[str, int, int]:
    """Return a suffix of at most `limit` tokens, the original token count and the suffix's."""
    tokenized = tokenizer.tokenize(text)
    original_count = tokenized.token_count
    # The suffix may tokenize differently on its own, so it is counted again.
    while (excess := tokenized.token_count - limit) > 0:
        text = text[max(1, tokenized.get_prefix_length(excess)) :]
        if not text:
            raise ArgumentError(
                f"truncating the prompt to {limit} tokens leaves it empty; "
                "raise max_input_tokens or max_tokens"
            )
        tokenized = tokenizer.tokenize(text)
    return text, original_count, tokenized.token_count
