"""The workloads. `prepare` does the untimed work, and returns the call to time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from benchmarks import inputs
from benchmarks.inputs import Request

# Each is a key of IMPLEMENTATIONS, followed by its flags.
LLAMA_CFFI = "llama_cffi"
LLAMA_CFFI_STREAMS = "llama_cffi stream"
LLAMA_CFFI_SERVER = "llama-cffi-serve"
BASELINE = "baseline"
BARE_LOOP = "bare-loop"
LLAMA_CPP = "llama-cpp-python"
LLAMA_SERVER = "llama-server"

_TEMPERATURE = 0.8
_GPU_SINGLE_STREAM_PEERS = (LLAMA_SERVER, "llama-server -bs")
_GPU_BATCH_PEERS = tuple(
    f"llama-server -np 64{flags}" for flags in ("", " -kvu", " -bs", " -kvu -bs")
)


@dataclass(frozen=True, kw_only=True)
class Workload:
    title: str
    model: str  # one of MODEL_NAMES
    prepare: Callable  # (implementation, case_index) -> a call that returns its output size
    peers: tuple[str, ...] = ()
    gpu_peers: tuple[str, ...] = ()  # replace `peers` on a GPU
    variants: tuple[str, ...] = ()  # our other interfaces, and the bare loop
    task: Literal["generate", "embed", "tokenize"] = "generate"
    n_ctx: int | None = None  # for every implementation; by default each chooses its own
    concurrency: int = 1
    max_request_tokens: int = 4096  # sizes the peers' KV cache if n_ctx is None
    draft_model: str | None = None  # for llama_cffi only
    restarts: bool = False  # the case is first run by a process that shares our disk cache
    # Sampled output can end early, so those workloads are compared by tokens per second.
    metric: Literal["seconds", "tokens/s", "MiB beyond the weights", "KiB per prompt"] = "seconds"


def _prepare_traffic(shape, implementation, case_index, **options):
    # Larger batches run other kernels, which a GPU loads on first use.
    warm_up = inputs.get_random_requests(-1 - case_index, min(shape[0], 16), (32, 32), (4, 4))
    implementation.generate(warm_up, temperature=_TEMPERATURE, **options)
    requests = inputs.get_random_requests(100 + case_index, *shape)
    return partial(implementation.generate, requests, temperature=_TEMPERATURE, **options)


def _define_traffic(title, count, prompt_lengths, output_lengths, concurrency=None, **options):
    concurrency, shape = concurrency or count, (count, prompt_lengths, output_lengths)
    is_batch = concurrency > 1
    variants = [LLAMA_CFFI_STREAMS] if concurrency == count else []  # otherwise it streams anyway
    return Workload(
        title=title,
        model="one-layer",
        prepare=partial(_prepare_traffic, shape, concurrency=concurrency, **options),
        peers=("llama-server -np 256 -kvu" if is_batch else LLAMA_SERVER,),
        gpu_peers=_GPU_BATCH_PEERS if is_batch else _GPU_SINGLE_STREAM_PEERS,
        variants=(*variants, LLAMA_CFFI_SERVER, BARE_LOOP),
        concurrency=concurrency,
        max_request_tokens=prompt_lengths[1] + output_lengths[1],
        metric="tokens/s",
    )


def _prepare_long_prefill(implementation, case_index):
    implementation.generate(inputs.get_random_requests(-1 - case_index, 1, (512, 512), (1, 1)))
    requests = inputs.get_random_requests(100 + case_index, 1, (4096, 4096), (1, 1))
    return partial(implementation.generate, requests)


def _prepare_prompts(get_prompts, max_tokens, implementation, case_index, **options):
    if "schema" in options:  # the first schema has a one-time cost
        implementation.generate([Request("Hello", 8)], schema={"type": "boolean"})
    requests = [Request(prompt, max_tokens) for prompt in get_prompts(case_index)]
    return partial(implementation.generate, requests, **options)


def _prepare_story(max_tokens, **options):
    def get_prompts(case_index):
        return [inputs.get_story_prompt(case_index)]

    return partial(_prepare_prompts, get_prompts, max_tokens, temperature=_TEMPERATURE, **options)


def _prepare_document(character_count, max_tokens, **options):
    def get_prompts(case_index):
        (document,) = inputs.get_documents(case_index, 1, character_count)
        return [inputs.format_chat_prompt(f"{document}\n\nRetell this as a very long story.")]

    return partial(_prepare_prompts, get_prompts, max_tokens, **options)


def _prepare_conversations(implementation, case_index):
    documents = inputs.get_documents(case_index, 3, 6_600)
    conversations = [[{"role": "system", "content": document}] for document in documents]

    def run_turns(questions):
        for question in questions:
            for messages in conversations:
                messages.append({"role": "user", "content": question})
                messages.append({"role": "assistant", "content": implementation.chat(messages, 16)})
        return len(questions) * len(conversations)

    run_turns(inputs.QUESTIONS[:1])
    return partial(run_turns, inputs.QUESTIONS[1:4])


def _prepare_restart(implementation, case_index):
    (document,) = inputs.get_documents(case_index, 1, 13_300)
    question = inputs.QUESTIONS[implementation.config["is_first_start"]]
    messages = [{"role": "system", "content": document}, {"role": "user", "content": question}]
    return lambda: len(implementation.chat(messages, 1))


def _prepare_embed(implementation, case_index):
    texts = inputs.get_sentences(case_index)
    return lambda: len(implementation.embed(texts))


def _prepare_encode(implementation, case_index):
    text = inputs.get_megabyte_text(case_index)
    return lambda: len(implementation.encode(text))


def _prepare_decode(implementation, case_index):
    tokens = implementation.encode(inputs.get_megabyte_text(case_index))
    return lambda: len(implementation.decode(tokens))


def _prepare_queue(implementation, case_index):
    requests = inputs.get_random_requests(case_index, 100_000, (4, 4), (1, 1))
    return partial(implementation.generate, requests)


_prepare_16_stories = partial(
    _prepare_prompts, partial(inputs.get_short_prompts, count=16), 32, temperature=_TEMPERATURE
)
_large = partial(Workload, model="smollm2-1.7b", peers=(LLAMA_SERVER,))
_medium = partial(Workload, model="smollm2-360m", peers=(LLAMA_SERVER,), n_ctx=4096)

GROUPS = {
    "traffic": {
        "single": _define_traffic("One stream, 512 tokens", 1, (32, 32), (512, 512)),
        "single-logprobs": _define_traffic(
            "One stream, top-5 logprobs", 1, (32, 32), (512, 512), logprobs=5
        ),
        "batch-64": _define_traffic("64 requests, 64 tokens in, 96 out", 64, (64, 64), (96, 96)),
        "batch-256": _define_traffic("256 requests, 32 in, 64 out", 256, (32, 32), (64, 64)),
        "mixed": _define_traffic(
            "160 requests from 64 clients, 32-512 in, 16-192 out", 160, (32, 512), (16, 192), 64
        ),
        "long-prefill": Workload(
            title="Prefill of 4,096 tokens",
            model="one-layer",
            prepare=_prepare_long_prefill,
            peers=(LLAMA_SERVER,),
            variants=(BARE_LOOP,),
            max_request_tokens=4097,
        ),
    },
    "large": {
        "large-single": _large(
            title="One stream, 1.7B", prepare=_prepare_story(64), metric="tokens/s"
        ),
        "large-draft": _large(
            title="One stream, 1.7B, with the 135M model drafting",
            prepare=_prepare_story(64),
            draft_model="smollm2-135m",
            metric="tokens/s",
        ),
        "large-prefill": _large(
            title="Prefill of 1,500 characters, 1.7B", prepare=_prepare_document(1_500, 1)
        ),
        "large-16": _large(
            title="16 clients, 32 tokens each, 1.7B",
            prepare=_prepare_16_stories,
            peers=("llama-server -np 16 -kvu",),
            concurrency=16,
            max_request_tokens=64,
            metric="tokens/s",
        ),
    },
    "context": {
        "conversations": _medium(
            title="Three 1,500-token conversations in turn", prepare=_prepare_conversations
        ),
        "long-decode": _medium(
            title="Prefill of 3,400 tokens, then 256 tokens",
            prepare=_prepare_document(15_000, 256, temperature=_TEMPERATURE, ignore_eos=True),
            peers=(LLAMA_SERVER, "llama-server -fa off"),
        ),
        "restart": _medium(
            title="First token after a restart, 3,000-token system prompt",
            prepare=_prepare_restart,
            restarts=True,
        ),
    },
    "short": {
        "free": _medium(
            title="One stream of free text, 96 tokens",
            prepare=_prepare_story(96),
            peers=(LLAMA_CPP, LLAMA_SERVER),
            metric="tokens/s",
        ),
        "rewrite": _medium(
            title="Rewrite code in the prompt, up to 200 tokens",
            prepare=partial(_prepare_prompts, lambda i: [inputs.get_rewrite_prompt(i)], 200),
            peers=(LLAMA_CPP, "llama-server --spec-default"),
        ),
        "schema": _medium(
            title="Fill a six-field JSON schema",
            prepare=partial(
                _prepare_prompts, lambda i: [inputs.get_json_prompt(i)], 200, schema=inputs.SCHEMA
            ),
            peers=(LLAMA_CPP, LLAMA_SERVER),
        ),
        "many": _medium(
            title="16 prompts, 32 tokens each",
            prepare=_prepare_16_stories,
            peers=(LLAMA_CPP, "llama-server -np 16 -kvu"),
            metric="tokens/s",
        ),
        "shared": _medium(
            title="16 questions on one 3,500-character text",
            prepare=partial(_prepare_prompts, inputs.get_question_prompts, 16),
            peers=(LLAMA_CPP, "llama-server -np 1"),
        ),
        "logprobs": _medium(
            title="128 tokens with top-5 logprobs",
            prepare=_prepare_story(128, logprobs=5),
            peers=("llama-cpp-python logits_all", LLAMA_SERVER),
            metric="tokens/s",
        ),
        "embed": Workload(
            title="Embed 400 sentences",
            model="minilm",
            prepare=_prepare_embed,
            peers=(LLAMA_CPP, "onnxruntime"),
            task="embed",
        ),
        "encode": _medium(
            title="Encode 1 MB",
            prepare=_prepare_encode,
            peers=(LLAMA_CPP, "tokenizers"),
            task="tokenize",
        ),
        "decode": _medium(
            title="Decode its tokens",
            prepare=_prepare_decode,
            peers=(LLAMA_CPP, "tokenizers"),
            task="tokenize",
        ),
    },
    "memory": {
        "short-request": _large(
            title="A four-token request, 1.7B",
            prepare=_prepare_story(4),
            peers=(),
            metric="MiB beyond the weights",
        ),
        "queue": Workload(
            title="100,000 queued four-token prompts",
            model="small",
            prepare=_prepare_queue,
            metric="KiB per prompt",
        ),
    },
}
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}
