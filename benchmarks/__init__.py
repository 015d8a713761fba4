"""Measurements of the auditor. Run each as `python -m benchmarks.NAME` from the repository's root."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))  # for the gallery
