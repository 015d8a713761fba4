"""Turns each leading finding into a script that needs only torch and the subject."""

from attnspec.repro.build import with_reproducers

__all__ = ["with_reproducers"]
