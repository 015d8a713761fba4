"""Causal language models: tokens in, logits out, and a loss when given targets."""

from attnspec.core.kind import Kind
from attnspec.kinds import LAWS, SPEC

KIND = Kind(
    name="decoder",
    chapters=(SPEC / "decoder.md", SPEC / "sites.md"),
    laws=LAWS,
    probing="attnspec.kinds.decoder.probing",
    diagnoser="attnspec.kinds.decoder.diagnosis:DecoderDiagnoser",
    reproducing="attnspec.kinds.decoder.reproducing:DecoderReproducing",
    generality=2,
)
