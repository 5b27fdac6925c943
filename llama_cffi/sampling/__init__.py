"""Token sampling: the `Sampling` parameters, and the samplers that a `Chain` composes."""

from llama_cffi.sampling.base import Sampler, Setup
from llama_cffi.sampling.builtin import (
    AdaptiveP,
    Dry,
    Infill,
    MinP,
    Mirostat,
    MirostatV2,
    Penalties,
    Random,
    Temperature,
    TopK,
    TopNSigma,
    TopP,
    Typical,
    Xtc,
)
from llama_cffi.sampling.candidates import Candidates, Logits
from llama_cffi.sampling.chain import Chain
from llama_cffi.sampling.numpy_samplers import Greedy, LogitBias, Processor, ProcessorFunction
from llama_cffi.sampling.settings import Sampling
from llama_cffi.sampling.watermark import Detection, Watermark

__all__ = [
    "AdaptiveP",
    "Candidates",
    "Chain",
    "Detection",
    "Dry",
    "Greedy",
    "Infill",
    "LogitBias",
    "Logits",
    "MinP",
    "Mirostat",
    "MirostatV2",
    "Penalties",
    "Processor",
    "ProcessorFunction",
    "Random",
    "Sampler",
    "Sampling",
    "Setup",
    "Temperature",
    "TopK",
    "TopNSigma",
    "TopP",
    "Typical",
    "Watermark",
    "Xtc",
]
