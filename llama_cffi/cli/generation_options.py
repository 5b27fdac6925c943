"""The flags shared by the commands that generate text."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

from llama_cffi.cli.load_options import add_load_options, get_load_options
from llama_cffi.cli.options import model_option

if TYPE_CHECKING:
    from llama_cffi import Completion, Model, Sampling
    from llama_cffi.chat import ChatCompletion

_SAMPLING_FLAGS = {
    "temperature": (float, "Sampling temperature; 0 is greedy."),
    "seed": (int, "Random seed, for reproducible output."),
    "top_k": (int, "Keep the K most probable tokens; 0 keeps all."),
    "top_p": (float, "Keep the most probable tokens up to this cumulative probability."),
    "min_p": (float, "Minimum probability, relative to the most probable token's."),
    "typical_p": (float, "Cumulative probability for locally typical sampling."),
    "top_n_sigma": (float, "Keep logits within this many standard deviations of the maximum."),
    "repeat_penalty": (float, "Multiplicative penalty on the logits of recent tokens."),
    "presence_penalty": (float, "Subtracted once from the logit of each recent token."),
    "frequency_penalty": (float, "Subtracted from a token's logit for each recent occurrence."),
    "repeat_last_n": (int, "Number of recent tokens that the penalties consider."),
    "dry_multiplier": (float, "Strength of the DRY penalty on repeated token sequences."),
    "dry_base": (float, "Base of the DRY penalty's exponential growth."),
    "dry_allowed_length": (int, "Longest repeated sequence that DRY does not penalize."),
    "dry_penalty_last_n": (int, "Number of recent tokens that DRY searches."),
    "xtc_probability": (float, "Probability that XTC removes the most probable tokens."),
    "xtc_threshold": (float, "Minimum probability of a token that XTC can remove."),
    "dynatemp_range": (float, "Range of the entropy-based dynamic temperature."),
    "dynatemp_exponent": (float, "Exponent that maps entropy to dynamic temperature."),
    "mirostat": (int, "Mirostat version, 1 or 2; 0 disables it."),
    "mirostat_tau": (float, "Mirostat's target surprise, in bits."),
    "mirostat_eta": (float, "Mirostat's learning rate."),
}


def add_generation_options[F: Callable[..., Any]](command: F) -> F:
    """Add `model`, `max_tokens`, `stop` and the flags that `load_model_and_sampling` reads."""
    options = [
        model_option,
        click.option("-n", "--max-tokens", type=int, help="Default: until the end token."),
        click.option("--stop", multiple=True, help="A stop string. May be repeated."),
        add_load_options,
        *(
            click.option(f"--{name.replace('_', '-')}", type=value_type, help=help_text)
            for name, (value_type, help_text) in _SAMPLING_FLAGS.items()
        ),
        click.option(
            "--logit-bias",
            type=(int, float),
            multiple=True,
            metavar="ID BIAS",
            help="Add BIAS to a token's logit; -inf bans it. May be repeated.",
        ),
        click.option(
            "--dry-sequence-breaker",
            "dry_sequence_breakers",
            multiple=True,
            help="Text at which DRY's sequence matching stops. May be repeated.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def load_model_and_sampling(
    source: str | None, flags: dict[str, Any], **options: Any
) -> tuple[Model, Sampling]:
    from llama_cffi import Model, Sampling

    settings = _get_given_flags(flags, [*_SAMPLING_FLAGS, "dry_sequence_breakers"])
    settings["logit_bias"] = dict(flags["logit_bias"])
    sampling = Sampling(**settings)  # validates the flags before the slow model load
    model = Model(source, **get_load_options(flags), **options)
    return model, sampling.with_defaults(model.default_sampling)


def warn_if_context_full(
    completion: Completion | ChatCompletion | None, max_tokens: int | None
) -> None:
    """Report on standard error if the context length, and not `max_tokens`, ended the output."""
    if completion is None or completion.finish_reason != "length":
        return
    if completion.usage.completion_tokens != max_tokens:
        click.echo(
            f"Warning: the output is truncated: the context is full at "
            f"{completion.usage.total_tokens} tokens; raise --n-ctx",
            err=True,
        )


def _get_given_flags(flags: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: flags[name] for name in names if flags[name] not in (None, ())}
