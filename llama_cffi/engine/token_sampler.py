"""Advances requests from a batch's logits: samples tokens, verifies drafts, adds forced tokens."""

from collections.abc import Sequence

from llama_cffi import checks
from llama_cffi.engine.logprobs import LogSoftmax
from llama_cffi.engine.request import GenerationRequest, Request
from llama_cffi.results import FinishReason, TokenLogprob
from llama_cffi.sampling import Candidates, Chain, Logits
from llama_cffi.sampling.batch import BatchedSampler, sample_rows
from llama_cffi.sampling.batch_logits import BatchLogits

# In one step, so that a sampler that always forces tokens cannot block the engine.
MAX_FORCED_TOKENS = 512
# Rows that need more candidates than this are sampled apart, so that they do not slow the others.
_NARROW_CANDIDATE_COUNT = 128


def sample_single_step(request: Request, logits: Logits) -> None:
    chain, request.is_decoding = request.sampling.sampler, True
    assert isinstance(chain, Chain)
    token = _sample_with_chain(chain, logits)
    request.stream_token_budget -= 1
    if token in request.sampling.tokenizer.end_tokens:
        request.output_queue.put(None)
    else:
        request.append_tokens([token])
        request.output_queue.put(token)


class GenerationStep:
    """One step of a generation request, which adds at most `remaining_context_length` tokens."""

    __slots__ = ("_draft", "_draft_matches", "_token_limit", "request", "row")

    def __init__(
        self,
        request: GenerationRequest,
        remaining_context_length: float,
        draft: Sequence[int] = (),
    ) -> None:
        self.request = request
        self.row = 0  # of the logits for the next token
        self._token_limit = min(remaining_context_length, request.remaining_output_token_count)
        self._draft = list(draft[::-1])  # the tokens still to verify, last first
        self._draft_matches = True

    @property
    def can_sample(self) -> bool:
        """A draft token's row is valid only if every token before it was accepted."""
        return self._draft_matches and not self.request.finished

    def process_prompt_rows(self, logits: BatchLogits, rows: range) -> bool:
        """Process the rows of prompt tokens, and return whether there is a row to sample from.

        `rows` has one for each token from `logits_start_index` on, then for each draft token.
        """
        request = self.request
        prompt_row_count = len(request.sequence.tokens) - 1 - request.logits_start_index
        if prompt_row_count:
            self._add_prompt_logprobs(logits, rows[:prompt_row_count])
            if prompt_row_count >= len(rows):
                return False
        self.row = rows[prompt_row_count]
        if not request.is_decoding:
            request.is_decoding = True
            request.output.record_first_token_time()
        request.output.drafted_token_count += len(self._draft)
        if self._token_limit <= 0:
            self.finish("length")
        return not request.finished

    def sample_with_chain(self, chain: Chain, logits: BatchLogits) -> None:
        request = self.request
        top_count = request.logprob_options.output_top_count
        self.add_forced_tokens()
        while self.can_sample:
            row = logits.get_row(self.row)
            if top_count is None:
                self.add_token(_sample_with_chain(chain, row))
            else:
                token = _sample_with_chain(chain, row.copy())  # samplers modify the row
                top = logits.find_top_tokens([self.row], max(1, top_count))
                self.add_token(token, self.create_logprob(LogSoftmax(logits, self.row, top), token))
            request.output.match_stops()  # so that samplers accept no token after a stop
            self._finish_if_stopped()
            self.add_forced_tokens()

    def add_forced_tokens(self) -> None:
        """Add the tokens that a constraint dictates. Only their logprobs would need logits."""
        request, chain = self.request, self.request.sampling.sampler
        if not isinstance(chain, Chain) or self._token_limit <= 0:
            return
        if request.logprob_options.output_top_count is not None:
            return
        forced_count, n_vocab = 0, request.sampling.tokenizer.n_vocab
        while (
            not request.finished
            and forced_count < MAX_FORCED_TOKENS
            and (forced_tokens := chain.forced())
        ):
            for token in checks.require_token_ids("a sampler's forced()", forced_tokens, n_vocab):
                if not request.finished:
                    chain.accept(token)
                    self.add_token(token)
                    request.output.match_stops()
                    self._finish_if_stopped()
                    forced_count += 1

    def add_token(self, token: int, logprob: TokenLogprob | None = None) -> None:
        request, output, draft = self.request, self.request.output, self._draft
        if token in request.sampling.tokenizer.end_tokens:
            self.finish("stop", logprob)
            return
        if self._draft_matches and draft and draft.pop() == token:
            output.accepted_token_count += 1
        else:
            self._draft_matches = False
        self.row += 1
        request.sequence.tokens.append(token)
        request.logits_start_index += 1
        request.stream_token_budget -= 1
        request.remaining_output_token_count -= 1
        self._token_limit -= 1
        output.pending_tokens.append((token, logprob))
        if self._token_limit <= 0:
            self.finish("length")

    def create_logprob(self, log_softmax: LogSoftmax, token: int) -> TokenLogprob:
        top_count = self.request.logprob_options.output_top_count or 0
        return log_softmax.create_logprob(token, top_count, self.request.sampling.tokenizer)

    def finish(self, reason: FinishReason, end_logprob: TokenLogprob | None = None) -> None:
        self.request.finished = True
        self.request.output.finish_state = reason, end_logprob

    def _finish_if_stopped(self) -> None:
        if self.request.output.has_matched_stop and not self.request.finished:
            self.finish("stop")

    def _add_prompt_logprobs(self, logits: BatchLogits, rows: range) -> None:
        request = self.request
        top_count = request.logprob_options.prompt_top_count or 0
        top = logits.find_top_tokens(rows, max(1, top_count))
        for index, row in enumerate(rows):
            request.logits_start_index += 1
            token = request.sequence.tokens[request.logits_start_index]
            log_softmax = LogSoftmax(logits, row, top, index)
            logprob = log_softmax.create_logprob(token, top_count, request.sampling.tokenizer)
            request.output.add_prompt_logprob(logprob)


def sample_batch(steps: list[tuple[GenerationStep, BatchedSampler]], logits: BatchLogits) -> None:
    """Sample all `steps` together. Each further round samples after an accepted draft token."""
    while steps:
        groups: dict[bool, list[tuple[GenerationStep, BatchedSampler]]] = {}
        candidate_counts = {False: 1, True: 1}
        for step, sampler in steps:
            count = max(sampler.candidate_count, step.request.logprob_options.output_top_count or 0)
            groups.setdefault(is_wide := count > _NARROW_CANDIDATE_COUNT, []).append(
                (step, sampler)
            )
            if count > candidate_counts[is_wide]:
                candidate_counts[is_wide] = count
        for is_wide, group in groups.items():
            _sample_round(group, logits, candidate_counts[is_wide])
        steps = [pair for pair in steps if pair[0].can_sample]


def _sample_round(
    steps: list[tuple[GenerationStep, BatchedSampler]], logits: BatchLogits, candidate_count: int
) -> None:
    top = logits.find_top_tokens([step.row for step, _ in steps], candidate_count)
    log_softmaxes: dict[int, LogSoftmax] = {}
    for index, (step, sampler) in enumerate(steps):
        request = step.request
        try:
            if request.logprob_options.output_top_count is not None:
                log_softmaxes[index] = LogSoftmax(logits, step.row, top, index)
            if sampler.has_adjustments:
                sampler.adjust_top_tokens(top, index, logits, step.row, request.sequence.tokens)
        except Exception as error:
            request.fail(error)
    tokens = sample_rows(top, [sampler for _, sampler in steps])
    for index, ((step, _), token) in enumerate(zip(steps, tokens, strict=True)):
        if step.request.finished:
            continue
        if isinstance(token, Exception):
            step.request.fail(token)
        elif log_softmax := log_softmaxes.get(index):
            step.add_token(token, step.create_logprob(log_softmax, token))
        else:
            step.add_token(token)


def _sample_with_chain(chain: Chain, logits: Logits) -> int:
    token = chain.choose(Candidates(logits))
    chain.accept(token)
    return token
