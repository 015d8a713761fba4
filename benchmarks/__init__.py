"""Measurements of the auditor. Run each as `python -m benchmarks.NAME` from the repository's root."""
