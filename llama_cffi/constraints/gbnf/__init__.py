"""GBNF, llama.cpp's grammar format.

llama.cpp's matcher cannot be interrupted, takes exponential time on some short grammars and
re-matches every token at each step. This one computes the same masks with a lazily built, cached
DFA, under a work budget.
"""

from llama_cffi.constraints.gbnf.grammar import Grammar

__all__ = ["Grammar"]
