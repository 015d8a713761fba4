"""The SigLIP loss: two towers' embeddings, a temperature and a bias in, one number out."""

from attnspec.core.kind import Kind
from attnspec.kinds import LAWS, SPEC

KIND = Kind(
    name="siglip",
    chapters=(SPEC / "siglip.md",),
    laws=LAWS,
    probing="attnspec.kinds.siglip.probing",
    diagnoser="attnspec.kinds.siglip.diagnosis:LossDiagnoser",
    reproducing="attnspec.kinds.siglip.reproducing:LossReproducing",
    generality=1,
)
