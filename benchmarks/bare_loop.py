"""Continuous batching that only calls llama_process: no sampling, detokenizing or stop checks."""

from collections import deque
from contextlib import ExitStack

from benchmarks.implementations import Implementation

_BATCH_SIZE = 2048
_DECODED_TOKEN = 100


class BareLoop(Implementation):
    """llama.cpp still copies every row of logits to the host, which an engine can avoid."""

    def __init__(self, workload, config, flags):
        super().__init__(workload, config)
        from llama_cffi import Model
        from llama_cffi.native import ffi, lib

        self.lib, self.position_pointer = lib, ffi.new("llama_pos *")
        resources = ExitStack()
        self.close = resources.close
        options = {"n_ctx": 256, "parallel": 1, "draft": False, "threads": config["threads"]}
        model = resources.enter_context(Model(config["model"], **options))
        n_ctx = workload.concurrency * workload.max_request_tokens
        context = model.context(n_ctx=n_ctx, parallel=workload.concurrency, batch_size=_BATCH_SIZE)
        self.context = resources.enter_context(resources.enter_context(context).raw())
        self.batch = lib.llama_batch_ext_init(self.context)
        resources.callback(lib.llama_batch_ext_free, self.batch)

    def generate(self, requests, **sampling_options):
        """The prompts must be token ids."""
        waiting, free_ids = deque(requests), deque(range(self.workload.concurrency))
        running = {}  # seq_id -> the positions that remain to be decoded
        memory = self.lib.llama_get_memory(self.context)
        while waiting or running:
            prefill = []
            while waiting and free_ids:
                seq_id, (prompt, max_tokens) = free_ids.popleft(), waiting.popleft()
                last = len(prompt) - 1
                prefill += [(seq_id, i, token, i == last) for i, token in enumerate(prompt)]
                running[seq_id] = deque(range(len(prompt), last + max_tokens))
            self._process(prefill)
            self._process(
                [(i, left.popleft(), _DECODED_TOKEN, True) for i, left in running.items() if left]
            )
            for seq_id in [seq_id for seq_id, left in running.items() if not left]:
                del running[seq_id]
                self.lib.llama_memory_seq_rm(memory, seq_id, -1, -1)
                free_ids.append(seq_id)
        return sum(request.max_tokens for request in requests)

    def _process(self, entries):
        """Run (seq_id, position, token, needs_logits) entries, and wait for the logits."""
        lib, batch = self.lib, self.batch
        for start in range(0, len(entries), _BATCH_SIZE):
            lib.llama_batch_ext_clear(batch)
            for seq_id, position, token, needs_logits in entries[start : start + _BATCH_SIZE]:
                index = lib.llama_batch_ext_add_token(batch, seq_id, token)
                self.position_pointer[0] = position
                lib.llama_batch_ext_set_pos(batch, index, self.position_pointer)
                lib.llama_batch_ext_set_output_logits(batch, index, needs_logits)
            if status := lib.llama_process(self.context, lib.LLAMA_PROCESS_TYPE_DECODE, batch):
                raise RuntimeError(f"llama_process returned {status}")
        lib.llama_synchronize(self.context)
