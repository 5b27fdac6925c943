"""Adapters that give each library the same interface. Each imports its library on construction.

`generate(requests, ...)` returns the number of output tokens.
"""

import ast
import asyncio
import json
import math
import os
import sys
import time
from pathlib import Path


class Implementation:
    pid = "self"  # of the process whose memory is measured

    def __init__(self, workload, config):
        self.workload, self.config = workload, config
        self.timelines = []  # for each stream: its start time, then the time of each chunk

    def run_clients(self, requests, concurrency, stream_request):
        """Send the requests from `concurrency` clients, each of which waits for its response."""
        pending = iter(requests)

        async def run_client():
            token_count = 0
            for request in pending:
                self.timelines.append(timeline := [time.perf_counter()])
                token_count += await stream_request(request, timeline)
            return token_count

        async def run_all():
            clients = [run_client() for _ in range(concurrency or len(requests))]
            return sum(await asyncio.gather(*clients))

        return asyncio.run(run_all())

    def close(self):
        pass


class LlamaCffi(Implementation):
    """Flags are `name=value` load options, or `stream` to use streams instead of generate_many."""

    def __init__(self, workload, config, flags):
        super().__init__(workload, config)
        from llama_cffi import Model, Sampling
        from llama_cffi.options import LoadOptions

        options = {"n_ctx": workload.n_ctx, "threads": config["threads"]}
        options["draft"] = config["draft_model"]
        if workload.restarts and "prefix_cache_directory" in LoadOptions.__annotations__:
            options["prefix_cache_directory"] = config["state_directory"]  # a baseline may lack it
        settings = (flag.split("=") for flag in flags if flag != "stream")
        options |= {name: ast.literal_eval(value) for name, value in settings}
        self.model, self.sampling_class = Model(config["model"], **options), Sampling
        self.always_streams = "stream" in flags
        self.encode, self.decode = self.model.encode, self.model.decode
        self.embed, self.close = self.model.embed, self.model.close

    def generate(self, requests, concurrency=None, temperature=0, ignore_eos=False, **options):
        bias = dict.fromkeys(self.model.tokenizer.end_tokens if ignore_eos else (), -math.inf)
        sampling = self.sampling_class(temperature=temperature, logit_bias=bias)

        async def stream_request(request, timeline):
            prompt, max_tokens = request
            async for chunk in self.model.stream(
                prompt, sampling, max_tokens=max_tokens, **options
            ):
                timeline.append(time.perf_counter())
                completion = chunk.completion
            return completion.usage.completion_tokens

        if self.always_streams or (concurrency or math.inf) < len(requests):
            return self.run_clients(requests, concurrency, stream_request)
        (max_tokens,) = {request.max_tokens for request in requests}
        prompts = [request.prompt for request in requests]
        outputs = self.model.generate_many(prompts, sampling, max_tokens=max_tokens, **options)
        return sum(output.usage.completion_tokens for output in outputs)

    def chat(self, messages, max_tokens):
        greedy = self.sampling_class(temperature=0)
        return self.model.chat(messages, greedy, max_tokens=max_tokens).text


class Baseline(LlamaCffi):
    """llama_cffi from another built checkout."""

    def __init__(self, workload, config, flags):
        sys.path.insert(0, config["baseline"])
        os.environ["PYTHONPATH"] = config["baseline"]  # for its child processes
        os.chdir(config["baseline"])
        super().__init__(workload, config, flags)


class LlamaCppPython(Implementation):
    """Flags are boolean arguments of `Llama` to enable."""

    def __init__(self, workload, config, flags):
        super().__init__(workload, config)
        os.environ["LLAMA_CPP_LIB_PATH"] = str(Path(config["server"]).parent)
        sys.path.append(config["python_peers"])
        import llama_cpp

        self.grammar_class = llama_cpp.LlamaGrammar
        options = dict.fromkeys(flags, True)
        options |= {"n_threads": config["threads"], "n_threads_batch": config["threads"]}
        if workload.task == "embed":
            options["embedding"] = True
        else:
            options["n_ctx"] = workload.n_ctx or workload.max_request_tokens
        self.model = llama_cpp.Llama(config["model"], verbose=False, **options)
        self.embed, self.decode = self.model.embed, self.model.detokenize

    def encode(self, text):
        return self.model.tokenize(text.encode(), add_bos=False)

    def generate(self, requests, concurrency=None, temperature=0, schema=None, **options):
        if schema:
            options["grammar"] = self.grammar_class.from_json_schema(json.dumps(schema), False)
        outputs = (
            self.model(prompt, max_tokens=max_tokens, temperature=temperature, **options)
            for prompt, max_tokens in requests
        )
        return sum(output["usage"]["completion_tokens"] for output in outputs)


class Tokenizers(Implementation):
    def __init__(self, workload, config, flags):
        super().__init__(workload, config)
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_file(f"{config['checkpoint']}/tokenizer.json")
        self.decode = self.tokenizer.decode

    def encode(self, text):
        return self.tokenizer.encode_batch_fast([text])[0].ids


class OnnxRuntime(Tokenizers):
    """F32 weights, in batches of 32 texts that are sorted by length."""

    def __init__(self, workload, config, flags):
        super().__init__(workload, config, flags)
        sys.path.append(config["python_peers"])
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        self.tokenizer.enable_padding()  # to the longest text in each batch
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = config["threads"]
        self.session = onnxruntime.InferenceSession(config["onnx_model"], options)

    def embed(self, texts):
        import numpy as np

        sorted_texts, batches = sorted(texts, key=len), []
        for start in range(0, len(texts), 32):
            encodings = self.tokenizer.encode_batch_fast(sorted_texts[start : start + 32])
            ids = np.array([encoding.ids for encoding in encodings])
            mask = np.array([encoding.attention_mask for encoding in encodings])
            feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            hidden_states, *_ = self.session.run(None, feeds)
            sums = np.einsum("bt,btd->bd", mask.astype(np.float32), hidden_states)
            batches.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
        return np.concatenate(batches)
