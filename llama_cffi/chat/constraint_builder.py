"""Builds the sampler that enforces a reply's tool grammar, constraint and reasoning budget."""

from collections.abc import Iterator
from itertools import chain

from llama_cffi.chat.options import ResolvedChatOptions
from llama_cffi.chat.prompt_builder import RenderedConversation
from llama_cffi.chat.reasoning import ReasoningBudgetSampler, ReasoningTracker
from llama_cffi.chat.reply_format import PROBE_ANSWER, PROBE_REASONING
from llama_cffi.chat.samplers import (
    EagerGrammarSampler,
    ForcedPrefixSampler,
    LazyGrammarSampler,
    ReasoningThenAnswerSampler,
    SingleCallGrammar,
    UnionSampler,
)
from llama_cffi.chat.template import PROBE_MESSAGES, TemplateOutput
from llama_cffi.constraints import Constraint, Grammar
from llama_cffi.errors import TemplateError
from llama_cffi.sampling import Chain, Sampler


def build_chat_constraint(
    conversation: RenderedConversation,
    options: ResolvedChatOptions,
    answer_constraint: Constraint | None,
) -> Sampler | None:
    """Return the sampler that constrains the reply, or None if the reply is unconstrained."""
    output, special_tokens = conversation.template_output, conversation.special_token_index
    samplers: list[Sampler] = []
    if options.reasoning_budget is not None and output.reasoning_ends:
        tracker = ReasoningTracker(output)
        samplers.append(ReasoningBudgetSampler(tracker, options.reasoning_budget, special_tokens))
    if options.tool_call_required or (options.tools and not answer_constraint and output.grammar):
        samplers.append(_build_tool_call_sampler(conversation, output, options))
    elif answer_constraint and options.tools:
        calls_only = conversation.reply_format.build_output(options, calls_only=True)
        tool_call_sampler = _build_tool_call_sampler(conversation, calls_only, options)
        answer_sampler = _build_answer_sampler(conversation, answer_constraint, options)
        samplers.append(UnionSampler(tool_call_sampler, answer_sampler))
    elif answer_constraint:
        samplers.append(_build_answer_sampler(conversation, answer_constraint, options))
    return Chain(*samplers) if samplers else None


def _build_tool_call_sampler(
    conversation: RenderedConversation, output: TemplateOutput, options: ResolvedChatOptions
) -> Sampler:
    special_tokens = conversation.special_token_index
    grammar = (
        Grammar(output.grammar)
        if options.parallel_tool_calls
        else SingleCallGrammar(output.grammar)
    )
    if output.triggers:
        return LazyGrammarSampler(
            grammar, output.triggers, ReasoningTracker(output), special_tokens
        )
    if conversation.reply_format.generic_template:  # its calls are the content of the reply
        return _build_answer_sampler(conversation, grammar, options)
    return EagerGrammarSampler(grammar, output.generation_prompt, special_tokens)


def _build_answer_sampler(
    conversation: RenderedConversation, constraint: Constraint, options: ResolvedChatOptions
) -> Sampler:
    """Return a sampler that applies `constraint` after the reasoning and the answer prefix."""
    output, special_tokens = conversation.template_output, conversation.special_token_index
    tracker = ReasoningTracker(output)
    branches: list[Sampler] = []
    if tracker.phase != "inside" and (prefix := _find_answer_prefix(conversation, "")) is not None:
        branches.append(ForcedPrefixSampler(special_tokens.encode_markup(prefix), constraint))
    if tracker.phase == "inside" or (
        tracker.phase == "before" and (options.reasoning or not branches)
    ):
        start_tag = output.reasoning_start if tracker.phase == "before" else ""
        prefixes: dict[str, str] = {}
        for end_tag in output.reasoning_ends:
            prefix = _find_answer_prefix(conversation, start_tag + PROBE_REASONING + end_tag)
            if prefix is not None:  # some llama.cpp handlers list tags that their parsers reject
                prefixes[end_tag] = prefix
        if prefixes:
            tracker.push(start_tag.encode())
            sampler = ReasoningThenAnswerSampler(
                tracker, prefixes, constraint.copy(), special_tokens
            )
            branches.append(ForcedPrefixSampler(special_tokens.encode_markup(start_tag), sampler))
    return UnionSampler(*branches) if branches else constraint


def _find_answer_prefix(conversation: RenderedConversation, reasoning_block: str) -> str | None:
    """Return the markup after `reasoning_block` that makes the following text parse as content."""
    output = conversation.template_output
    candidates = chain(
        _iterate_continuation_prefixes(conversation) if reasoning_block else (),
        [""],
        _iterate_history_prefixes(conversation),
    )
    for prefix in candidates:
        reply = output.generation_prompt + reasoning_block + prefix + PROBE_ANSWER
        annotated = conversation.special_token_index.annotate_markup(reply)
        parsed = output.parser.parse(annotated, partial=True)
        if parsed and parsed.content == PROBE_ANSWER:
            return prefix
    return None


def _iterate_continuation_prefixes(conversation: RenderedConversation) -> Iterator[str]:
    """Yield the markup between the reasoning end tag and the content of a continued message."""
    try:
        rendered = conversation.reply_format.render_continuation(has_reasoning=True)
    except TemplateError:
        return
    rendered = rendered.rpartition(PROBE_ANSWER)[0]
    after_reasoning = rendered.rpartition(PROBE_REASONING)[2]
    for end_tag in conversation.template_output.reasoning_ends:
        if end_tag in after_reasoning:
            yield after_reasoning.partition(end_tag)[2]


def _iterate_history_prefixes(conversation: RenderedConversation) -> Iterator[str]:
    """Yield each suffix of the text before an earlier assistant message, shortest first."""
    messages = [*PROBE_MESSAGES, {"role": "assistant", "content": PROBE_ANSWER}]
    try:
        output = conversation.reply_format.render_variant(
            messages=messages, add_generation_prompt=False
        )
    except TemplateError:
        return
    rendered = output.text.rpartition(PROBE_ANSWER)[0]
    yield from (rendered[-length:] for length in range(1, min(len(rendered), 64) + 1))
