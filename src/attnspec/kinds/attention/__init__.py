"""Attention functions: q, k and v in, weighted values out."""
