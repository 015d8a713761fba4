"""Audits released libraries, and writes docs/field.md."""
