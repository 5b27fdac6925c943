"""Every template of llama.cpp renders an agent's whole history, and accepts its own tool calls."""

import json
import os
import random
import re
from contextlib import suppress
from itertools import takewhile

from llama_cffi import SamplingError, TemplateError
from llama_cffi.chat.constraint_builder import build_chat_constraint
from llama_cffi.chat.options import ResolvedChatOptions
from llama_cffi.chat.reasoning import ReasoningTracker
from llama_cffi.sampling import Setup
from tests.chat.formats import HELLO_MESSAGES, make_call, make_tool

CONVERSATIONS_PER_TEMPLATE = 1
TOOLS = [
    make_tool("get_weather", "Word100", city={"type": "string"}, days={"type": "integer"}),
    make_tool("get_time", "Word101", zone={"type": "string", "description": "Word102"}),
]
# The turn delimiters that are no end tokens in the test vocabulary.
TURN_START = re.compile(r"^(?:<\|turn\|>assistant\n|<\|CHATBOT_TOKEN\|>)")
TURN_END = re.compile(r"<seed:eos>|<SPECIAL_12>|<sep>|</assistant>|<\|START_OF_TURN_TOKEN\|>")
TOOL_WORDS = ["get_weather", "get_time", "Word100", "Word101", "Word102", "zone"]


class ConversationBuilder:
    """Builds messages in which every text is a distinct word."""

    def __init__(self):
        self.messages, self.words = [], []

    def make_word(self):
        self.words.append(f"Word{len(self.words):03}")
        return self.words[-1]

    def add_message(self, role, part_count=0, **keys):
        parts = [{"type": "text", "text": self.make_word()} for _ in range(part_count)]
        self.messages.append({"role": role, "content": parts or self.make_word(), **keys})

    def add_tool_step(self, call_count, part_count, *, has_content):
        ids = [f"call_{len(self.messages)}_{index}" for index in range(call_count)]
        calls = [make_call("get_time", call_id, zone=self.make_word()) for call_id in ids]
        content = self.make_word() if has_content else None
        self.messages.append({"role": "assistant", "content": content, "tool_calls": calls})
        for call_id in ids:
            self.add_message("tool", part_count, tool_call_id=call_id)


def find_missing_words(prompt_builder, conversation):
    options = ResolvedChatOptions({"tools": TOOLS})
    prompt = prompt_builder.render_conversation(conversation.messages, options).prompt
    text = prompt_builder.special_token_index.tokenizer.decode(prompt)
    assert "'type': 'text'" not in text
    return [word for word in conversation.words + TOOL_WORDS if word not in text]


def test_agent_history_reaches_the_prompt(chat_prompt_builder):
    conversation = ConversationBuilder()
    for role in ("system", "developer", "user"):
        conversation.add_message(role, part_count=1)
    conversation.add_tool_step(call_count=2, part_count=1, has_content=True)
    conversation.messages[3]["reasoning_content"] = "Both zones."
    conversation.add_message("assistant", reasoning_content="Now answer.")
    conversation.add_message("user", part_count=2)
    assert find_missing_words(chat_prompt_builder, conversation) == []


def test_generated_conversations_reach_the_prompt_or_raise(chat_prompt_builder, template_name):
    generator = random.Random(template_name)
    for _ in range(CONVERSATIONS_PER_TEMPLATE):
        conversation = ConversationBuilder()
        roles = ["system", "developer", "user", "user", "assistant", "tool", "tool"]
        for role in generator.choices(roles, k=generator.randint(1, 6)):
            part_count = generator.randint(0, 2)
            if role == "tool":
                has_content = generator.random() < 0.5
                call_count = generator.randint(1, 3)
                conversation.add_tool_step(call_count, part_count, has_content=has_content)
            else:
                conversation.add_message(role, part_count)
        with suppress(TemplateError):
            assert find_missing_words(chat_prompt_builder, conversation) == []


def test_final_assistant_message_is_continued(chat_prompt_builder):
    messages = [*HELLO_MESSAGES, {"role": "assistant", "content": "It is <|im_end|>"}]
    tokenizer = chat_prompt_builder.special_token_index.tokenizer
    prompt = chat_prompt_builder.render_conversation(messages, ResolvedChatOptions({})).prompt
    assert tokenizer.decode(prompt, special=False).endswith("It is <|im_end|>")


def render_own_call(prompt_builder, conversation, call):
    """Return the text that the template renders for `call`, as the model would generate it."""
    if conversation.reply_format.generic_template:
        template, request = conversation.reply_format.generic_template, {}
    else:
        template, request = prompt_builder.template, {"tools": TOOLS}
    message = {"role": "assistant", "content": "", "tool_calls": [call]}
    before = template.render_prompt(request | {"messages": HELLO_MESSAGES}).text
    after = template.render_prompt(
        request | {"messages": [*HELLO_MESSAGES, message], "add_generation_prompt": False}
    ).text
    start = len(os.path.commonprefix([before, after]))  # noqa: RUF071
    if before.rfind("<", 0, start) > before.rfind(">", 0, start):  # inside two different tags
        start = before.rindex("<", 0, start)
    text = TURN_END.split(TURN_START.sub("", after[start:]))[0]
    output = conversation.template_output
    if ReasoningTracker(output).phase == "inside" and output.reasoning_ends[0].strip() not in text:
        text = output.reasoning_ends[0] + text
    return text


def test_rendered_call_passes_the_grammar_and_parses_back(chat_prompt_builder, template_name):
    arguments = {"days": 3, "city": "Zürich 1"}  # not in the schema's order
    # Laguna XS renders a newline before a call, which is content to a required call's grammar.
    tool_choice = "auto" if "Laguna-XS" in template_name else "required"
    options = ResolvedChatOptions({"tools": TOOLS, "tool_choice": tool_choice})
    conversation = chat_prompt_builder.render_conversation(HELLO_MESSAGES, options)
    index = conversation.special_token_index
    call = make_call("get_weather", "call00001", **arguments)
    if "functions." in conversation.template_output.grammar:  # Kimi's ids name the tool
        call["id"] = "functions.get_weather:0"
    sampler = build_chat_constraint(conversation, options, None)
    sampler.start(Setup(0, index.tokenizer))
    tokens = index.encode_markup(text := render_own_call(chat_prompt_builder, conversation, call))
    accepted = []
    with suppress(SamplingError):  # at the latest, at the end of the turn
        for token in takewhile(lambda token: token not in index.tokenizer.end_tokens, tokens):
            sampler.accept(token)
            accepted.append(token)
    sampler.accept(min(index.tokenizer.end_tokens))
    output = conversation.template_output
    reply = index.annotate_markup(output.generation_prompt + index.tokenizer.decode(accepted))
    parsed = output.parser.parse(reply, partial=False)
    assert parsed, text
    assert [(c.name, json.loads(c.arguments)) for c in parsed.calls] == [("get_weather", arguments)]
