"""Whether a site is softmax attention at all. The other rules would wrong anything else."""

from attnspec.inside.sites.finding import EXPONENTIALS
from attnspec.inside.sites.site import Site, not_understood
from attnspec.inside.sites.suspects import arithmetic
from attnspec.inside.sites.vectors import varies


def check_form(site: Site) -> None:
    between = site.pair.between
    if any(stretch.having({"as_strided"}) for stretch in (between, *(one.stretch for one in site.roles))):
        raise not_understood("it lays windows over its tokens with as_strided, which cannot be replayed")
    if site.is_over_channels:
        raise not_understood("its first product sums over the tokens, as in linear attention")
    if between.having(EXPONENTIALS):
        return
    has_features = any(one.activations or one.stretch.having(EXPONENTIALS) for one in (site.q, site.k))
    if (
        has_features
        or any(one.is_shifted for one in site.roles)
        or varies(site.k.token_origins.label, -1).any()
    ):
        raise not_understood("it has no softmax, and may be linear attention")
    found, cause = "no exponential lies between its two products", "No softmax turns the scores into weights"
    raise site.breach(found, cause, [site.pair.mix.step, *arithmetic(between)], unless="architecture=other")
