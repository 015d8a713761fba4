"""Exact traces and the sympy derivations that write them. Regenerate with `python -m attnspec.golden`."""
