"""site.visibility and site.bias: which keys each query sees, and what is added to their scores."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attnspec.core.errors import Undecided
from attnspec.infer.declarations import Declaration, declarations
from attnspec.infer.rotary.surroundings import Surroundings
from attnspec.infer.vocabulary import has_word, names
from attnspec.inside.sites.grids import grids
from attnspec.inside.sites.heads import count_of
from attnspec.inside.sites.site import Site, reshapes
from attnspec.inside.sites.softmax import additions
from attnspec.inside.sites.vectors import distinct
from attnspec.inside.tape import Step, Value, upstream

MASKING = -5e3  # halfway to the mildest usual stand-in for -inf
COMPARING = {"tril", "triu", "lt", "le", "gt", "ge", "eq", "ne", "bitwise_not", "logical_not", "bitwise_and"}


@dataclass(frozen=True)
class Sight:
    """Between the tokens of one sequence, whichever head or sample it holds of."""

    seen: Tensor  # (tokens, tokens)

    @property
    def distances(self) -> Tensor:
        steps = torch.arange(len(self.seen))
        return steps[:, None] - steps

    @property
    def reach(self) -> tuple[int, int]:
        """How far back and ahead."""
        distances = self.distances[self.seen]
        return (int(distances.max()), -int(distances.min())) if len(distances) else (0, 0)

    @property
    def is_a_band(self) -> bool:
        back, ahead = self.reach
        return self.seen.equal((self.distances <= back) & (self.distances >= -ahead))

    @property
    def chunk(self) -> int | None:
        """The length of the runs of tokens, if each sees only its own run."""
        size, steps = self.reach[0] + 1, torch.arange(len(self.seen))
        together = steps[:, None] // size == steps // size
        return (
            size if self.seen.equal(together & (self.distances >= 0)) or self.seen.equal(together) else None
        )


def own_columns(site: Site) -> Tensor:
    """The columns of weights that belong to the tokens that also ask."""
    return distinct(site.own_key)


def sight_of(site: Site) -> Sight | None:
    columns = own_columns(site)
    is_whole = all(
        one.pair.mix.step is site.pair.mix.step or one.q.projections != site.q.projections
        for one in site.siblings
    )
    if len(columns) < 2 or not is_whole:
        return None
    rows = site.own_key >= 0
    seen = torch.zeros(len(columns), len(columns))
    visible = site.weighing.at_rest > 0
    seen.index_add_(
        0,
        torch.searchsorted(columns, site.own_key[rows]),
        (visible & site.weighing.made)[rows][:, columns].float(),
    )
    return Sight(seen > 0)


def added_values(site: Site) -> list[Value]:
    between = site.pair.between
    return [
        value for step in additions(site) for value in between.constants(step) if value.tensor.numel() > 1
    ]


def mask_steps(site: Site) -> list[Step]:
    """Where its mask is applied, and then where it is made."""
    made = [
        step
        for step in reversed(upstream(added_values(site), lambda s: not s.results[0].live))
        if step.name in COMPARING
    ]
    return [*additions(site)[:1], *made, *additions(site)] or [site.pair.scores.step]


def windows_declared(site: Site) -> tuple[Declaration | None, list[Declaration]]:
    """The window that this very layer declares, and all that the model does."""
    is_local = Surroundings(site.occasion.root, site.owner.path).is_local
    said = declarations(site.module, names("keys_in_window"), (int,), configs=bool(is_local))
    own = (one for one in said if one.value > 0 and is_local is not False)
    everywhere = [
        one
        for one in declarations(site.occasion.root, names("window", "chunk_length"), (int,))
        if one.value > 0
    ]
    return next(own, None), everywhere


def check_visibility(site: Site) -> None:
    if not site.occasion.is_decoder or site.occasion.masked or (sight := sight_of(site)) is None:
        return
    (back, ahead), count = sight.reach, len(sight.seen)
    if ahead > 0:
        cause = (
            "Its mask lets a query see later keys." if additions(site) else "Nothing hides the later keys."
        )
        raise site.breach(f"a query sees the key {ahead} after it", cause, mask_steps(site))
    if not sight.seen.diagonal()[1:].any():
        raise site.breach("no query sees its own key", "Its mask hides the diagonal.", mask_steps(site))
    if site.occasion.conventions.get("pattern") == "any":
        return
    if not (sight.is_a_band or sight.chunk):
        raise Undecided(
            "it sees neither all the past, nor a window, nor a chunk. If that is intended, pass --set pattern=any"
        )
    own, everywhere = windows_declared(site)
    override = "if that is intended, pass --set pattern=any."
    if back < count - 1 and everywhere:
        # A `sliding_window` counts the query's own key. Other names may or may not.
        def fits(one: Declaration) -> bool:
            counts_own = one.path.endswith(names("keys_in_window")) and "config" in vars(site.module)
            return one.value in ((back + 1,) if counts_own else (back, back + 1, 2 * back))

        if not any(map(fits, [own] if own else everywhere)):
            cause = f"Its window is not that of {(own or everywhere[0]).reason.text}; {override}"
            raise site.breach(f"a query sees {back + 1} keys", cause, mask_steps(site))
    elif own and count > own.value + 1 and back == count - 1:
        raise site.breach(
            f"a query sees all {count} keys", f"It ignores {own.reason.text}; {override}", mask_steps(site)
        )


def bias_of(site: Site) -> Tensor | None:
    """(N, M, S), against each query's own key. NaN where hidden, and None if there is none."""
    weighing = site.weighing
    if not (site.own_key >= 0).any() or weighing.mixes_heads:
        return None
    logits = weighing.raw_bias.where(weighing.raw_bias > MASKING, math.nan)
    bias = (logits - logits.gather(-1, site.own_key.clamp(min=0)[..., None])).where(
        site.own_key[..., None] >= 0, math.nan
    )
    return bias if (bias.abs() > weighing.rounding(0))[weighing.visible].any() or (bias > 1).any() else None


def sort_of_bias(site: Site) -> str:
    values = [value for value in added_values(site) if value.tensor.is_floating_point()]
    if any(value.live for value in values):
        return "computed from the tokens"
    learnt = {name for value in values for name in value.learnt if "sink" not in name}
    if learnt:
        return "learnt, by offset" if any(has_word(name, "relative_word") for name in learnt) else "learnt"
    return "fixed"


def slopes_of(site: Site, bias: Tensor) -> Tensor | None:
    """For each head, how much the bias falls with each step of distance, if it does so evenly."""
    distances = (site.own_key[..., None] - torch.arange(bias.shape[-1])).abs()
    heads, ratios = site.of_rows(site.q.heads), (-bias / distances).where(distances > 0, math.nan)
    if (heads < 0).any():
        return None
    slopes = torch.stack([ratios[heads == head].nanmedian() for head in range(count_of(heads))])
    off = (bias + slopes[heads][..., None] * distances).nan_to_num().abs()
    allowed = (
        site.weighing.rounding(0)
        + 8 * site.occasion.table_roundoff * slopes.nan_to_num().abs().max() * bias.shape[-1]
    )
    return slopes if off.max() <= allowed else None


def alibi_slopes(heads: int) -> Tensor:
    """A geometric run for the largest power of two, then every other slope of the next one."""
    power = 1 << (heads.bit_length() - 1)
    steps = torch.cat([torch.arange(1, power + 1), torch.arange(heads - power) + 0.5]).double()
    return torch.exp2(-8 * steps / power)


def follows_offsets(site: Site, bias: Tensor) -> bool:
    """Whether two pairs of tokens that lie alike get one bias, on a line or on some grid."""
    columns, heads = own_columns(site), site.of_rows(site.q.heads)
    rows = (heads == heads.max()) & (site.own_key >= 0)
    own, found = (
        torch.searchsorted(columns, site.own_key[rows]),
        bias.where(site.weighing.visible, math.nan)[rows][:, columns],
    )
    for prefix, places in grids(len(columns)):
        offsets = places[:, None] - places + places[-1]
        names = (offsets[..., 0] * 2 * len(places) + offsets[..., 1])[own[own >= prefix] - prefix]
        values = found[own >= prefix][:, prefix:]
        names, values = names[values.isfinite()], values[values.isfinite()]
        one_each = torch.zeros(int(names.max()) + 1, dtype=values.dtype).scatter(0, names, values)
        if (one_each[names] - values).abs().max() <= 2 * site.weighing.rounding(float(values.abs().max())):
            return True
    return len(columns) < 3


def check_bias(site: Site) -> None:
    if site.occasion.masked or site.occasion.positions is not None or (bias := bias_of(site)) is None:
        return
    sort, made = sort_of_bias(site), upstream(added_values(site), lambda step: not step.results[0].live)
    computed = [step for step in reversed(made) if step.pointwise and step.name != "clone"]
    if sort == "fixed" and (slopes := slopes_of(site, bias)) is not None:
        check_slopes(site, slopes, [*additions(site), *computed])
        return
    if (
        sort == "learnt, by offset"
        and site.occasion.conventions.get("pattern") != "any"
        and not follows_offsets(site, bias)
    ):
        cause = "Its relative bias is not a function of the offset, on a line or on any grid."
        raise site.breach(
            "two pairs of tokens at one offset get different biases",
            cause,
            [*reshapes(made[::-1]), *computed],
        )
    if (
        sort == "fixed"
        and len(distinct(bias.round(decimals=3).abs())) == 2
        and bias.nan_to_num().abs().max() < 1.001
    ):
        cause = "A mask of zeros and ones is added to the scores, so it hides nothing."
        raise site.breach("its bias has the same size wherever it is not 0", cause, mask_steps(site))


def check_slopes(site: Site, slopes: Tensor, suspects: list[Step]) -> None:
    shown = ", ".join(f"{float(one):.4g}" for one in slopes[:8])
    if (slopes < 0).any():
        raise site.breach(
            f"its bias falls by {shown} with each step", "Its ALiBi bias favours distant keys.", suspects
        )
    heads = len(slopes)
    recipes = (alibi_slopes(heads), torch.exp2(-8 * torch.arange(1, heads + 1).double() / heads))
    # Some add the bias before the scale.
    factors = (1.0, site.q.width**-0.5)
    is_usual = any(torch.allclose(slopes, one * factor, rtol=1 / 64) for one in recipes for factor in factors)
    has_own = any(declarations(site.occasion.root, names("alibi_setting")))
    if (
        not (is_usual or has_own or len(site.siblings) > 1)
        and site.occasion.conventions.get("pattern") != "any"
    ):
        cause = "Its slopes are not ALiBi's powers of two; if that is intended, pass --set pattern=any."
        raise site.breach(f"its bias falls by {shown} with each step", cause, suspects[::-1])
