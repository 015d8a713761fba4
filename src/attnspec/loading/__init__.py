"""Imports a user's file as its own programs would, and runs only what a target needs of it.

Reproducers carry the source of this package, so it imports nothing else of ours.
"""
