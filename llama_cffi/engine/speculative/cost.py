"""A cost model of the step, which decides how many draft tokens are worth verifying."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from llama_cffi._native import lib
from llama_cffi._native.context import NativeContext
from llama_cffi.engine.speculative.base import DraftToken

# From this batch size on, the CPU's flash attention reads the KV cache once for a tile of tokens.
ATTENTION_TILE_SIZE = 64
# Attending to one element of a KV cell takes as long as reading this many bytes of weights.
_ATTENTION_COST_BYTES = 4.5
_COMMON_DRAFT_LENGTHS = (0, 3, 7, 15, 31, 63)


class StepCost(NamedTuple):
    """The duration of a step, in units of one token's pass over the weights."""

    base: float
    per_token: float
    tile_size: int  # the matrix kernels process this many tokens at a time
    per_cell: float = 0  # for the attention of one token
    has_tiled_attention: bool = False
    context_length: int = 0
    shape_change: float = 0  # of a step whose token count differs from the previous step's

    def estimate(self, token_count: int) -> float:
        padded_count = -(-token_count // self.tile_size) * self.tile_size
        weights_cost = 1 if token_count == 1 else self.base + self.per_token * padded_count
        is_tiled = self.has_tiled_attention and token_count >= ATTENTION_TILE_SIZE
        attention_cost = self.per_cell * self.context_length * token_count
        return weights_cost + attention_cost * (0.4 if is_tiled else 1)

    def choose_draft_length(
        self, draft: Sequence[DraftToken], token_count: int, expected_token_count: float
    ) -> tuple[int, float]:
        """Return the draft length with the best throughput, and its expected accepted count.

        The batch already has `token_count` tokens and should yield `expected_token_count`.
        """
        probabilities = accumulate((each.acceptance_probability for each in draft), mul)
        accepted_counts = [0.0, *accumulate(probabilities)]

        def estimate_throughput(length: int) -> float:
            return (expected_token_count + accepted_counts[length]) / self.estimate(
                token_count + length
            )

        length = max(range(len(accepted_counts)), key=estimate_throughput)
        return length, accepted_counts[length]

    def choose_common_length(
        self, drafts: Sequence[Sequence[DraftToken]], limit: int, previous_length: int
    ) -> int:
        """Return the best of a few draft lengths, for sequences that must all have the same."""
        if not any(drafts):
            return 0
        probabilities = [
            list(accumulate((each.acceptance_probability for each in draft), mul))
            for draft in drafts
        ]

        def estimate_throughput(length: int) -> float:
            yielded_count = sum(1 + sum(each[:length]) for each in probabilities)
            cost = self.estimate(len(drafts) * (1 + length))
            return yielded_count / (cost + self.shape_change * (length != previous_length))

        candidates = _COMMON_DRAFT_LENGTHS if self.shape_change else range(limit + 1)
        lengths = (length for length in candidates if length <= limit)
        return max(lengths, key=estimate_throughput)


# Fitted to steps of 1 to 32 tokens on a CPU with AVX2. The GPU's is an estimate.
Q8_0_COST = StepCost(base=0.6, per_token=0.35, tile_size=2)
CPU_COST = StepCost(base=0.85, per_token=0.38, tile_size=2)
GPU_COST = StepCost(base=1.1, per_token=0.05, tile_size=1, shape_change=1)


def get_step_cost(native: NativeContext) -> StepCost:
    config, params = native.config, native.params
    if config.on_gpu:
        return GPU_COST
    cost = Q8_0_COST if config.file_type == lib.LLAMA_FTYPE_MOSTLY_Q8_0 else CPU_COST
    has_flash_attention = params.flash_attn_type != lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
    if config.is_recurrent or config.sliding_window or not has_flash_attention:
        return cost  # attention is a far smaller part of the step
    return cost._replace(
        per_cell=_ATTENTION_COST_BYTES * config.n_layer * config.n_embd / config.n_bytes,
        has_tiled_attention=params.type_k == params.type_v == lib.GGML_TYPE_F16,
    )
