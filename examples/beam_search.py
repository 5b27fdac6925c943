"""Beam search, on sequences that share KV cache. Usage: python beam_search.py [MODEL]"""

import sys

import numpy as np

from llama_cffi import Model

BEAM_WIDTH, STEP_COUNT = 4, 8

with Model(*sys.argv[1:2]) as model, model.context(n_ctx=256) as context:
    root = context.sequence()
    root.extend(model.encode("The capital of France is", add_special=True))
    beams, finished = [(0.0, root)], []

    for _ in range(STEP_COUNT):
        candidates = []
        for score, sequence in beams:
            logits = sequence.logits
            logprobs = logits - np.logaddexp.reduce(logits)
            for token in np.argsort(-logprobs)[:BEAM_WIDTH].tolist():
                candidates.append((score + float(logprobs[token]), sequence, token))
        candidates.sort(key=lambda candidate: -candidate[0])

        beams, new_tokens = [], {}
        for score, parent, token in candidates[:BEAM_WIDTH]:
            if token in model.tokenizer.end_tokens:
                finished.append((score, parent.tokens))
            else:
                beams.append((score, child := parent.fork()))
                new_tokens[child] = [token]
        context.extend(new_tokens)  # all the beams in one batch

    finished += [(score, sequence.tokens) for score, sequence in beams]
    for score, tokens in sorted(finished, reverse=True):
        print(f"{score:7.2f} {model.decode(tokens)!r}")
