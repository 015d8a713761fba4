"""site.bias: a bias of positions depends on their offset alone, and ALiBi has its slopes."""

import math

import torch
from torch import Tensor

from attnspec.infer.declarations import declarations
from attnspec.infer.vocabulary import names
from attnspec.inside.sites.grids import grids
from attnspec.inside.sites.sight import Sort, bias_of, slopes_of, sort_of_bias
from attnspec.inside.sites.site import Site
from attnspec.inside.sites.suspects import COPIES, additions, making_of_additions, moving
from attnspec.inside.sites.vectors import distinct
from attnspec.inside.tape import Step

ANY = "pattern=any"
COARSEST = 2.0**-6  # a slope may have been rounded to 16 bits


def alibi_slopes(heads: int) -> Tensor:
    """A geometric run for the largest power of two, then every other slope of the next one."""
    power = 1 << (heads.bit_length() - 1)
    steps = torch.cat([torch.arange(1, power + 1), torch.arange(heads - power) + 0.5]).double()
    return torch.exp2(-8 * steps / power)


def check_bias(site: Site) -> None:
    is_plain = not (site.occasion.masked or site.is_set(ANY)) and site.occasion.positions is None
    if not is_plain or (bias := bias_of(site)) is None:
        return
    made = making_of_additions(site.pair.between)
    computed = [step for step in made if step.pointwise and step.name not in COPIES]
    if (slopes := slopes_of(site, bias)) is not None:
        check_slopes(site, slopes, computed)
    elif sort_of_bias(site) is Sort.RELATIVE and not follows_offsets(site, bias):
        found = "two pairs of tokens at one offset get different biases"
        cause = "Its relative bias is not a function of the offset, on a line or on any grid"
        raise site.breach(found, cause, [*moving(made), *computed], unless=ANY)


def check_slopes(site: Site, slopes: Tensor, computed: list[Step]) -> None:
    found = f"its bias falls by {', '.join(f'{float(one):.4g}' for one in slopes[:8])} with each step"
    if (slopes < 0).any():
        suspects = [*additions(site.pair.between), *computed]
        raise site.breach(found, "Its ALiBi bias favours distant keys", suspects, unless=ANY)
    heads = len(slopes)
    recipes = (alibi_slopes(heads), torch.exp2(-8 * torch.arange(1, heads + 1).double() / heads))
    factors = (1.0, site.q.width**-0.5)  # some add the bias before the scale
    is_usual = any(
        torch.allclose(slopes, one * factor, rtol=COARSEST) for one in recipes for factor in factors
    )
    has_its_own = any(declarations(site.occasion.root, names("alibi_setting")))
    if not (is_usual or has_its_own or len(site.siblings) > 1):
        suspects = [*computed[::-1], *additions(site.pair.between)]
        raise site.breach(found, "Its slopes are not ALiBi's powers of two", suspects, unless=ANY)


def follows_offsets(site: Site, bias: Tensor) -> bool:
    """Whether two pairs of tokens that lie alike get one bias in each head, on a line or on some grid."""
    columns, rows = distinct(site.own_key), site.own_key >= 0
    own, heads = torch.searchsorted(columns, site.own_key[rows]), site.of_rows(site.q.heads)[rows]
    seen = bias.where(site.weighing.visible, math.nan)[rows][:, columns]

    def fits(prefix: int, places: Tensor) -> bool:
        offsets, side = places[:, None] - places + places[-1], 2 * (places[-1] + 1)
        placed = own >= prefix
        groups = (offsets[..., 0] * side[1] + offsets[..., 1])[own[placed] - prefix]
        groups, values = groups + heads[placed, None] * side.prod(), seen[placed, prefix:]
        groups, values = groups[values.isfinite()], values[values.isfinite()]
        one_of_each = values.new_zeros(int(groups.max()) + 1).scatter(0, groups, values)
        allowed = 2 * site.weighing.rounding(float(values.abs().max()))
        return bool((one_of_each[groups] - values).abs().max() <= allowed)

    return len(columns) < 3 or any(fits(*grid) for grid in grids(len(columns)))
