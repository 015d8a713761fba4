"""The laws. Every `test_*.py` here runs under pytest and under `attnspec audit`."""
