"""Learns about a subject: from its names, from what it declares, and from attempts to call it."""
