"""Attention functions: q, k and v in, weighted values out."""

from attnspec.core.kind import Kind
from attnspec.kinds import LAWS, SPEC

KIND = Kind(
    name="attention",
    chapters=(SPEC / "attention.md", SPEC / "accuracy.md"),
    laws=LAWS,
    probing="attnspec.kinds.attention.probing",
    diagnoser="attnspec.kinds.attention.diagnosis.diagnoser:AttentionDiagnoser",
    reproducing="attnspec.kinds.attention.reproducing:AttentionReproducing",
    generality=4,
)
