"""Speculative decoding: verifying draft tokens lets one forward pass yield several tokens.

A drafter only proposes. The step samples from the target model's logits and accepts the draft
tokens that match, so the output distribution is unchanged. Nothing here reads a clock, because a
seeded request must be reproducible.
"""
