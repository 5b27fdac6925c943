"""Classifier-free guidance: steers the output towards a positive and away from a negative prompt.

Usage: python guidance.py [MODEL]
"""

import sys

from llama_cffi import Model, Sampling

GUIDANCE_SCALE = 2.0
POSITIVE_PROMPT = "A glowing five-star review of a restaurant:\nThe food was"
NEGATIVE_PROMPT = "An angry one-star review of a restaurant:\nThe food was"

with Model(*sys.argv[1:2]) as model, model.context(n_ctx=256) as context:
    positive, negative = context.sequence(), context.sequence()
    positive.extend(model.encode(POSITIVE_PROMPT, add_special=True))
    negative.extend(model.encode(NEGATIVE_PROMPT, add_special=True))
    chain = Sampling(temperature=0).chain()
    decoder = model.tokenizer.decoder(continuation=True)

    for _ in range(16):
        token = chain.sample(negative.logits + GUIDANCE_SCALE * (positive.logits - negative.logits))
        if token in model.tokenizer.end_tokens:
            break
        print(decoder.push(token), end="", flush=True)
        context.extend({positive: [token], negative: [token]})
    print(decoder.flush())
