"""Finds the attention in a recorded pass, and holds each site to the clauses of `spec/sites.md`."""
