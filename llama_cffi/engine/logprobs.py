"""Builds `TokenLogprob` entries from a batch's logits."""

from llama_cffi.results import TokenLogprob
from llama_cffi.sampling.batch_logits import BatchLogits, TopTokens
from llama_cffi.sampling.candidates import check_max_logit
from llama_cffi.tokenizer import Tokenizer

MAX_TOP_LOGPROBS = 1000


class LogSoftmax:
    """The log-probabilities of one row, given row `index` of `top`, its unmodified top tokens."""

    def __init__(self, logits: BatchLogits, row: int, top: TopTokens, index: int = 0) -> None:
        self._logits, self._row = logits, row
        self._top_ids: list[int] = top.ids[index].tolist()
        self._top_logits: list[float] = top.logits[index].tolist()
        max_logit = check_max_logit(self._top_logits[0])
        self._log_sum_exp = logits.compute_log_sum_exp(row, max_logit)

    def create_logprob(self, token: int, top_count: int, tokenizer: Tokenizer) -> TokenLogprob:
        def create_entry(
            token: int, logit: float, top: tuple[TokenLogprob, ...] = ()
        ) -> TokenLogprob:
            text = tokenizer.piece(token).decode(errors="replace")
            return TokenLogprob(token, text, min(0.0, logit - self._log_sum_exp), top)

        if token in self._top_ids:
            logit = self._top_logits[self._top_ids.index(token)]
        else:
            logit = self._logits.get_row(self._row).item(token)
        top = map(create_entry, self._top_ids[:top_count], self._top_logits, strict=False)
        return create_entry(token, logit, tuple(top))
