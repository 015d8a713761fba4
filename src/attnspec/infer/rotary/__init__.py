"""Rotary positions: the formula of each scheme, and what a layer declares. See `spec/rotary.md`."""
