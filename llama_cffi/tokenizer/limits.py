"""Input limits that bound llama.cpp's tokenization time and memory."""

from llama_cffi import checks
from llama_cffi.errors import TokenizerError
from llama_cffi.platforms.threads import lazy_import_lock

TEXT_LIMIT = 2**28
"""The maximum characters in a text, so that its UTF-8 length fits llama.cpp's int32."""

RUN_LIMIT = 250_000
"""The maximum length of a run of letters, digits, whitespace or symbols."""

SLOW_RUN_LIMIT = 2_000
"""The maximum length of a run that the pre-tokenizer matches in quadratic time."""

# Each entry is a character class, and the regex that must follow its run for the limit to apply.
_RUN_CLASSES = {
    "letters": (r"[\p{L}\p{M}]", ""),
    "digits": (r"\p{N}", ""),
    "whitespace characters": (r"\s", ""),
    "symbols": (r"[^\s\p{L}\p{N}]", ""),
}
_SLOW_RUN_CLASSES = {
    "deepseek-llm": {"spaces before a digit or non-ASCII text": (r"[^\S\r\n]", r"[^\s!-/:-~]")},
    "superbpe": {"digits": _RUN_CLASSES["digits"]},
    "tekken-num3": {"digits": _RUN_CLASSES["digits"]},
}


def encode_utf8(name: str, text: object) -> bytes:
    if not isinstance(text, str):
        raise checks.make_type_error(name, "a string", text)
    if len(text) > TEXT_LIMIT:
        raise TokenizerError(f"{name} has {len(text):,} characters; the limit is {TEXT_LIMIT:,}")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise TokenizerError(
            f"{name} has the lone surrogate U+{ord(text[error.start]):04X} at index {error.start}, "
            "which UTF-8 cannot encode"
        ) from None


def check_run_lengths(text: str, pre_tokenizer: str | None) -> None:
    _check_run_classes(text, _RUN_CLASSES, RUN_LIMIT)
    _check_run_classes(text, _SLOW_RUN_CLASSES.get(pre_tokenizer or "", {}), SLOW_RUN_LIMIT)


def _check_run_classes(text: str, run_classes: dict[str, tuple[str, str]], limit: int) -> None:
    if len(text) <= limit or not run_classes:
        return
    with lazy_import_lock:
        import regex

    for name, (character_class, suffix_pattern) in run_classes.items():
        forward_pattern = regex.compile(f"{character_class}++")
        backward_pattern = regex.compile(f"(?r){character_class}*+")
        end = 0
        # A run longer than `limit` covers a multiple of `limit`, so only those indexes are tested.
        for index in range(limit, len(text), limit):
            if index < end or not (after := forward_pattern.match(text, index)):
                continue
            before = backward_pattern.match(text, 0, index)
            start, end = before.start() if before else index, after.end()
            if end - start > limit and regex.match(suffix_pattern, text, pos=end):
                raise TokenizerError(
                    f"the text has a run of {end - start:,} {name} at index {start}; "
                    f"the limit is {limit:,}"
                )
