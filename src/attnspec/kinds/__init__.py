"""The kinds of subject that attnspec brings. Each registers itself in the entry points `attnspec.kinds`."""

from importlib import resources

SPEC = resources.files("attnspec.spec")
LAWS = ("attnspec.properties.test_*", "attnspec.golden.test_replay_*")
