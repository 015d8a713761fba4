"""Test vectors for implementations in any language: fixed cases as files, and a judge of their results."""
