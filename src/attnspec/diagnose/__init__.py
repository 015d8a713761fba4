"""Tells why a subject fails: where a fault begins, its name, and which failures share it."""
