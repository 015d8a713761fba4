"""Multi-head attention modules, which hold their own projections, and whole blocks around them."""

from attnspec.core.kind import Kind
from attnspec.kinds import LAWS, SPEC

KIND = Kind(
    name="mha",
    chapters=(SPEC / "mha.md", SPEC / "sites.md"),
    laws=LAWS,
    probing="attnspec.kinds.mha.probing",
    diagnoser="attnspec.kinds.mha.diagnosis:ModuleDiagnoser",
    reproducing="attnspec.kinds.mha.reproducing:ModuleReproducing",
    generality=3,
)
