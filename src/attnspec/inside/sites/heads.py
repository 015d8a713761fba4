"""site.heads: each head has keys and values of one group, and the heads are joined in order."""

import torch
from torch import Tensor

from attnspec.infer.declarations import agreed, declarations
from attnspec.infer.vocabulary import names
from attnspec.inside.replay import MIXERS
from attnspec.inside.sites.site import Site, reshapes
from attnspec.inside.sites.vectors import distinct, span

MOST_SHOWN = 8  # heads


def count_of(heads: Tensor) -> int:
    return int(heads.max()) + 1


def groups(site: Site, heads: Tensor) -> list[int]:
    """For each query head, which of these (N, M) it meets."""
    own = site.of_rows(site.q.heads)
    known = (own >= 0) & (heads >= 0)
    if not known.any() or len(distinct(own[known])) < count_of(site.q.heads):
        return []
    return torch.zeros(count_of(own), dtype=torch.long).scatter(0, own[known], heads[known]).tolist()


def key_groups(site: Site) -> list[int]:
    return groups(site, site.of_keys(site.k.heads).amax(-1))


def orders(heads: int, shared: int) -> dict[str, list[int]]:
    return {
        "blocks": [head * shared // heads for head in range(heads)],
        "cycle": [head % shared for head in range(heads)],
    }


def grouping_of(site: Site) -> str | None:
    """None unless its keys are shared in one of the two usual orders."""
    keys = key_groups(site)
    usual = orders(len(keys), max(keys) + 1) if keys and 0 < max(keys) < len(keys) - 1 else {}
    return next((name for name, order in usual.items() if order == keys), None)


def listed(heads: list[int]) -> str:
    return ",".join(map(str, heads[:MOST_SHOWN])) + "…" * (len(heads) > MOST_SHOWN)


def check_heads(site: Site) -> None:
    if site.q.stretch.having(MIXERS) and site.q.projections == site.k.projections:  # it blends q with k
        return
    keys = key_groups(site)
    values = groups(site, site.v.heads.amax(1, keepdim=True).expand(site.own_key.shape))
    suspects = reshapes([*site.k.stretch.steps, *site.v.stretch.steps])
    spreading = [
        s for s in (*site.k.stretch.steps, *site.v.stretch.steps) if s.name in ("repeat", "cat", "expand")
    ]
    suspects = [*sorted(spreading, key=lambda step: step.name != "repeat"), *suspects]
    if keys and values and max(keys) == max(values) and keys != values:
        found = f"its heads read the key heads {listed(keys)}, but the value heads {listed(values)}"
        raise site.breach(found, "The keys and the values are not grouped alike.", suspects)
    if keys and len(site.siblings) == 1:
        allowed, pinned = orders(len(keys), max(keys) + 1), site.occasion.conventions.get("grouping")
        if keys not in ([allowed[pinned]] if pinned else allowed.values()):
            found = f"its heads read the key heads {listed(keys)}, not {listed(allowed[pinned or 'blocks'])}"
            raise site.breach(found, "The heads meet the keys of other heads.", suspects)
    if site.occasion.conventions.get("joining") != "any":
        check_order_of_joining(site)
    check_declared_count(site)


def check_order_of_joining(site: Site) -> None:
    """Head by head, or else in the order in which the values were projected."""
    for joined in site.joined.values():
        head, channel = (span(labels, 0)[1] for labels in (joined.head, joined.channel))
        known = (head >= 0) & (channel >= 0)
        head, channel = head[known], channel[known]
        if len(head) < 2 or site.v.is_shifted:
            continue
        is_one_run = all(len(stream) == 1 for stream in site.v.streams.values())
        by_head = (head.diff() > 0) | ((head.diff() == 0) & ((channel.diff() > 0) | (not is_one_run)))
        if not (by_head.all() or (channel.diff() >= 0).all()):
            found = f"the channels of its joined heads come from the heads {listed(head.tolist())}"
            cause = "The heads are not joined in order; if that is intended, pass --set joining=any."
            raise site.breach(found, cause, reshapes([*site.merging.steps, *site.v.stretch.steps]))


def check_declared_count(site: Site) -> None:
    """A differential layer has twice the heads that it declares."""
    own = [
        one for one in declarations(site.module, names("heads"), (int,), configs=False) if "." not in one.path
    ]
    said, count = agreed(own), count_of(site.q.heads)
    if "heads" in site.occasion.settings or not (said and count and len(site.siblings) == 1):
        return
    if count not in (said.value, 2 * said.value):
        cause = f"It declares {said.value} heads, but splits its channels among {count}"
        cause += f"; if that is intended, pass --set heads={count}."
        found = f"it has {count} heads of width {site.q.width}, against {said.reason.text}"
        raise site.breach(found, cause, reshapes(site.q.stretch.steps))
