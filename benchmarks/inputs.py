"""Benchmark inputs. Long texts and code come from Python's standard library and manual.

`case_index` selects one of six inputs: 0 to 2 are for tuning, and 3 to 5 for reported results.
"""

import random
import re
import sysconfig
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

TUNING_CASES, HELD_OUT_CASES = (0, 1, 2), (3, 4, 5)
_RANDOM_PROMPT_TOKENS = range(300, 1000)  # ordinary tokens in every model's vocabulary

SUBJECTS = [
    *("a lighthouse keeper", "the history of bread", "a journey to Mars", "how rivers form"),
    *("an old violin", "life in a beehive", "a city without cars", "the first printing press"),
    *("a lost dog", "why volcanoes erupt", "a chess champion", "winter in the mountains"),
    *("a secret garden", "how vaccines work", "a night train", "the deep sea", "a stolen map"),
    *("learning to swim", "the Roman roads", "a robot gardener", "the smell of rain"),
]
FUNCTIONS = [
    ("colorsys", "rgb_to_hsv", "maxc", "highest"),
    ("posixpath", "join", "path", "result"),
    ("genericpath", "_splitext", "dotIndex", "dot"),
    ("heapq", "_siftup", "childpos", "child"),
    ("calendar", "timegm", "days", "day_count"),
    ("bisect", "bisect_left", "mid", "middle"),
]
TOPICS = ["naming", "exceptions", "objects", "try", "calls", "assignment"]
PEOPLE = [
    ("a nurse", "Lisbon", 34),
    ("a bus driver", "Osaka", 58),
    ("a geologist", "Nairobi", 41),
    ("a baker", "Toronto", 27),
    ("a teacher", "Santiago", 63),
    ("a carpenter", "Helsinki", 45),
]
QUESTIONS = [
    *("What is this text about?", "Summarize it in one sentence.", "Who is it written for?"),
    *("Name one rule that it states.", "Which terms does it define?", "What can go wrong?"),
    *("Give an example of what it describes.", "What is the first thing it explains?"),
    *("What is the last thing it explains?", "Which part is hardest to understand?"),
    *("Suggest a title for it.", "What does it leave out?", "List three of its keywords."),
    *("Explain it to a child.", "Why does this topic matter?", "Ask a quiz question about it."),
]
SCHEMA = {
    "type": "object",
    "properties": {
        "occupation": {"type": "string", "maxLength": 40},
        "city_of_residence": {"type": "string", "maxLength": 40},
        "age_in_years": {"type": "integer"},
        "is_married": {"type": "boolean"},
        "number_of_children": {"type": "integer"},
        "employment_status": {"enum": ["employed", "unemployed", "retired"]},
    },
    "additionalProperties": False,
}
SCHEMA["required"] = list(SCHEMA["properties"])


class Request(NamedTuple):
    prompt: str | list[int]
    max_tokens: int


def format_chat_prompt(text, assistant_prefix=""):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n{assistant_prefix}"


def get_short_prompts(case_index, count):
    rotated = SUBJECTS[3 * case_index :] + SUBJECTS[: 3 * case_index]
    return [f"{subject.capitalize()}: the story begins when" for subject in rotated[:count]]


def get_story_prompt(case_index):
    return format_chat_prompt(f"Write a long story about {SUBJECTS[3 * case_index]}.")


def get_rewrite_prompt(case_index):
    module, name, old, new = FUNCTIONS[case_index]
    code = re.search(rf"^def {name}\(.*?(?=^\S|\Z)", _read_module_source(module), re.M | re.S)[0]
    request = f"Rewrite this function, renaming `{old}` to `{new}`.\n\n```python\n{code}```"
    return format_chat_prompt(request, "```python\n")


def get_json_prompt(case_index):
    occupation, city, age = PEOPLE[case_index]
    return format_chat_prompt(
        f"Give JSON for {occupation} in {city}, aged {age}, married with two children."
    )


def get_passage(case_index, character_count=3500):
    text = " ".join(topics[name] for name in TOPICS[case_index:] + TOPICS[:case_index])
    return " ".join(text.split())[:character_count]


def get_question_prompts(case_index):
    return [
        format_chat_prompt(f"{get_passage(case_index)}\n\n{question}") for question in QUESTIONS
    ]


def get_documents(case_index, count, character_count):
    """Return `count` texts that do not overlap. A token is about 4.5 characters."""
    text = " ".join(_read_manual().split())[case_index * 30_000 :]
    return [text[index * character_count :][:character_count] for index in range(count)]


def get_random_requests(case_index, count, prompt_lengths, output_lengths):
    """Return requests with random token ids. Each length is uniform in an inclusive range."""
    rng = random.Random(case_index)
    return [
        Request(
            rng.choices(_RANDOM_PROMPT_TOKENS, k=rng.randint(*prompt_lengths)),
            rng.randint(*output_lengths),
        )
        for _ in range(count)
    ]


def _read_module_source(module):
    return Path(sysconfig.get_path("stdlib"), f"{module}.py").read_text("utf-8")


@cache
def _read_manual():
    return "\n".join(topics.values())


def get_sentences(case_index):
    text = " ".join(_read_manual().split())
    sentences = dict.fromkeys(re.findall(r"[A-Z][a-z][^.*|=]{20,160}\.", text))
    return list(sentences)[case_index % 3 :: 3][case_index // 3 * 100 :][:400]


def get_megabyte_text(case_index):
    code = "".join(map(_read_module_source, ("argparse", "tarfile")))
    return ((_read_manual() + code) * 3)[case_index * 50_000 :][:1_000_000]
