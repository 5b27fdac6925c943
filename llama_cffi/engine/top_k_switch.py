"""Decides when the device reduces the logits. Each switch makes llama.cpp reserve new graphs."""

from llama_cffi._native.context import NativeContext
from llama_cffi.engine.batch_policy import BatchPolicy
from llama_cffi.engine.scheduler import Scheduler
from llama_cffi.sampling.device import DEVICE_TOP_K

# Steps for which the reduction stays on with few requests, or off after prompt logprobs.
_HYSTERESIS_STEPS = 64


class DeviceTopKSwitch:
    """The reduction allows one row of logits per sequence, so no drafts or prompt logprobs."""

    def __init__(self, native: NativeContext, policy: BatchPolicy) -> None:
        config = native.config
        # It sees only the last micro-batch. Purely recurrent memory splits batches by seq_id.
        is_supported = config.has_attention_cells and config.supports_range_copy
        is_supported &= native.batch_size <= native.micro_batch_size
        self._native = native
        self._min_rows = policy.device_top_k_rows if is_supported else None
        self._steps_until_off = self._steps_until_on = 0
        self._deterministic_run_count = 0

    def update(self, scheduler: Scheduler) -> bool:
        """Switch the reduction for the next batch, and return whether it is on."""
        if self._min_rows is None:
            return False
        if self._deterministic_run_count != scheduler.deterministic_run_count:
            self._deterministic_run_count = scheduler.deterministic_run_count
            self._steps_until_off = self._steps_until_on = 0  # the two paths round differently
        self._steps_until_off -= 1
        self._steps_until_on -= 1
        if scheduler.needs_prompt_logits:
            self._steps_until_off, self._steps_until_on = 0, _HYSTERESIS_STEPS
        elif scheduler.running_count >= self._min_rows and self._steps_until_on <= 0:
            self._steps_until_off = _HYSTERESIS_STEPS
        is_on = self._steps_until_off > 0
        if not self._native.set_device_top_k(DEVICE_TOP_K if is_on else 0):
            self._min_rows = None
        return self._native.device_top_k is not None
