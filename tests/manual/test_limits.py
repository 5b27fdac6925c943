"""The limits page gives the figure of each constant that bounds input."""

import re

import pytest

from tests.subprocesses import PROJECT_ROOT

PACKAGE = PROJECT_ROOT / "llama_cffi"
ROWS = dict(
    re.findall(r"^\| (.*?) \| (.*) \|$", (PROJECT_ROOT / "docs/limits.md").read_text("utf-8"), re.M)
)

# How a row begins, and the constants whose values it gives.
CONSTANTS_BY_ROW = {
    "`n_ctx`": "options.MAX_N_CTX",
    "`parallel`": "options.MAX_PARALLEL",
    "`threads`": "options.MAX_THREADS",
    "Devices": "options.MAX_DEVICES",
    "`cpu_experts`": "options.MAX_LAYERS",
    "A draft model": "engine.speculative.draft_model._MAX_VOCABULARY_PADDING",
    "A GGUF header": "sources.header.MAX_HEADER_BYTES MAX_ITEMS",
    "A download": "sources.web._MAX_REDIRECTS",
    "Characters in a text": "tokenizer.limits.TEXT_LIMIT",
    "Letters": "tokenizer.limits.RUN_LIMIT",
    "Runs": "tokenizer.limits.SLOW_RUN_LIMIT",
    "Stops": "stops.MAX_STOPS MAX_STOP_LENGTH",
    "A stop pattern": "stops._MAX_UNROLLED SEARCH_TIMEOUT_SECONDS MAX_PATTERN_CPU_SECONDS",
    "Alternatives": "engine.logprobs.MAX_TOP_LOGPROBS",
    "Tokens that penalties": "sampling.builtin.MAX_LAST_N",
    "`cache_salt`": "kv_cache.sequence.MAX_CACHE_SALT_LENGTH",
    "`seed`": "sampling.base.MAX_SEED",
    "A schema or a grammar": "constraints.base.MAX_SOURCE_BYTES",
    "A regex": "constraints.regex.MAX_REGEX_BYTES",
    "Text that one regex": "constraints.base.MAX_REQUIRED_CHARACTERS",
    "A schema's nesting": "constraints.json_schema.MAX_DEPTH",
    "A schema's parts": "constraints.schema_normalizer.MAX_SUBSCHEMAS MAX_REFERENCES",
    "A schema's merged": "constraints.merging.MAX_MERGING_DEFINITIONS MAX_MERGED_REFERENCES",
    "Numbers": "constraints.schema_keywords.MAX_EXACT_INTEGER",
    "`multipleOf`": "constraints.schema_normalizer.MAX_REMAINDERS",
    "Compiling": "constraints.subprocess_validation.MAX_COMPILE_CPU_SECONDS",
    "Validating a finished": "constraints.schema_validation.MAX_VALIDATION_CPU_SECONDS",
    "Attempts at a valid": "engine.resampling.MAX_ATTEMPTS",
    "A grammar's groups": "constraints.gbnf.parser.MAX_DEPTH",
    "A grammar's ambiguity": "constraints.gbnf.stacks.MAX_WORK MAX_STACKS",
    "Processor time": "chat.template_workers.MAX_SECONDS SECONDS_PER_MESSAGE",
    "Memory": "chat.template_workers.MAX_MEMORY",
    "Rendered output": "chat.template_job.MAX_OUTPUT",
    "Tool schemas": "constraints.base.MAX_SOURCE_BYTES",
    "Nesting of tools": "chat.escaping.MAX_NESTING",
    "Checking a call": "constraints.schema_validation.MAX_VALIDATION_CPU_SECONDS",
    "A media file": "media.files.MAX_FILE_BYTES",
    "An image": "media.images.MAX_PIXELS MAX_SIDE",
    "Audio": "media.bitmaps.MAX_AUDIO_SECONDS",
    "JSON": "server.connection.MAX_JSON_DEPTH MAX_JSON_VALUES",
    "Fields": "server.protocol.MAX_FIELDS",
    "A prompt's text": "server.protocol.MAX_CHARACTERS_PER_TOKEN",
    "Other text": "server.protocol.MAX_TEXT_CHARACTERS",
    "A model's validation": "server.model_validation._MAX_SECONDS",
    "`/v1`: messages": "server.openai.fields.MAX_MESSAGES",
    "`/v1`: `n`": "server.openai.fields.MAX_CHOICES",
    "`/v1`: top logprobs": "server.openai.fields.MAX_TOP_LOGPROBS",
    "`/v1`: texts": "server.openai.embeddings.MAX_TEXTS",
    "`/v0`: stop": "server.v0.stop_patterns.MAX_PATTERNS MAX_PATTERN_CHARACTERS",
    "`/v0`: compiled": "server.v0.stop_patterns.MAX_PROGRAM_SIZE",
    "TGI: `best_of`": "server.tgi.parameters.MAX_BEST_OF MAX_TOP_N_TOKENS",
    "TGI: `/tokenize`": "server.protocol.MAX_TOKENIZE_CHARACTERS",
    "A file of templates": "client.templates.MAX_FILE_BYTES",
    "One event": "client.connection._MAX_EVENT_BYTES",
    "A line's length": "batch.input_file.MAX_LINE_LENGTH",
    "A line's nesting": "batch.jsonl.MAX_NESTING",
    "An `id`": "batch.job.MAX_ID_LENGTH",
}

# Sizes of caches, batches and messages. No input is refused for exceeding them.
NOT_INPUT_LIMITS = [
    "_native.params.MAX_OUTPUTS",
    "batch.results._MAX_ERROR_LENGTH",
    "batch.window.MAX_PENDING_ROWS",
    "chat.tool_values._MAX_LISTED_INTEGERS",
    "chat.schema_patterns._MAX_GROUPS",
    "constraints.gbnf.compiled_grammar._MAX_STATES _MAX_FORCED_BYTES",
    "constraints.schema_compiler._MAX_PROBED_NODES",
    "constraints.schema_normalizer._MAX_IMPLIED_UNIONS _MAX_ENUMERATED_KEYS",
    "embeddings.runner._MAX_TEXTS",
    "engine.speculative.base.MAX_DRAFT_TOKENS",
    "engine.token_sampler.MAX_FORCED_TOKENS",
    "media.cache.MAX_BYTES MAX_LAYOUTS",
    "server.errors._MAX_MESSAGE",
]


def read_constants():
    """Return the numeric constants, read from the source since some modules import slowly."""
    found = {}
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        for name, value in re.findall(r"^(\w+) = (\d[\d_. *-]*)", path.read_text("utf-8"), re.M):
            found[f"{module}.{name}"] = eval(value)
    return found


CONSTANTS = read_constants()


def expand_paths(group):
    module, _, names = group.rpartition(".")
    return [f"{module}.{name}" for name in names.split()]


def parse_figures(text):
    text = re.sub(r"[⁰¹²³⁴-⁹]+", lambda power: f"**{power[0]}", text)
    text = text.translate(str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789", ","))
    for unit, power in {"KiB": 10, "MiB": 20, "GiB": 30}.items():
        text = text.replace(f" {unit}", f"*2**{power}")
    return [eval(figure) for figure in re.findall(r"\d[\d.*]*(?: - 1)?", text)]


@pytest.mark.parametrize("start", CONSTANTS_BY_ROW)
def test_a_row_gives_its_constants(start):
    row = next(text for what, text in ROWS.items() if what.startswith(start))
    values = [CONSTANTS[path] for path in expand_paths(CONSTANTS_BY_ROW[start])]
    assert parse_figures(row)[: len(values)] == values


def test_no_limit_is_left_out():
    known = {
        path
        for group in [*CONSTANTS_BY_ROW.values(), *NOT_INPUT_LIMITS]
        for path in expand_paths(group)
    }
    assert {path for path in CONSTANTS if re.search("MAX_|LIMIT", path)} - known == set()
    assert known - set(CONSTANTS) == set()
