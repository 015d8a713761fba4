"""Causal language models: tokens in, logits out, and a loss when given targets."""
