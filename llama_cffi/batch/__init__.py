"""Batch inference over the lines of `llama-cffi batch` and the rows of Ray Data."""
