import sys

import pytest


@pytest.fixture
def tmp_path(tmp_path):
    """A module that one test wrote must not stand in for another test's module of that name."""
    before = set(sys.modules)
    yield tmp_path
    for name in set(sys.modules) - before:
        if str(tmp_path) in repr(getattr(sys.modules[name], "__dict__", {}).get("__spec__")):
            del sys.modules[name]
