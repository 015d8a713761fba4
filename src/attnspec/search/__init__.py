"""Finds the cases of a law: covering arrays, draws, shrinking, and what a slow subject can afford."""
