"""site.heads: each head has keys and values of one group, and the heads are joined in order."""

import torch
from torch import Tensor

from attnspec.infer.declarations import agreed, declarations
from attnspec.infer.vocabulary import names
from attnspec.inside.replay import MIXERS
from attnspec.inside.sites.site import Site
from attnspec.inside.sites.suspects import reshapes
from attnspec.inside.sites.vectors import Vectors, count_of, distinct

MOST_SHOWN = 8  # heads


def groups(site: Site, heads: Tensor) -> list[int]:
    """For each query head, which of these (N, M) it meets. Empty unless that is known of all."""
    own = site.of_rows(site.q.heads)
    known = (own >= 0) & (heads >= 0)
    if not known.any() or len(distinct(own[known])) < count_of(site.q.heads):
        return []
    return torch.zeros(count_of(own), dtype=torch.long).scatter(0, own[known], heads[known]).tolist()


def key_groups(site: Site) -> list[int]:
    return groups(site, site.of_keys(site.k.heads).amax(-1))


def orders(like: list[int]) -> dict[str, list[int]]:
    """The usual ways for as many heads to share as many groups."""
    heads, shared = len(like), max(like) + 1
    return {
        "blocks": [head * shared // heads for head in range(heads)],
        "cycle": [head % shared for head in range(heads)],
    }


def grouping_of(site: Site) -> str | None:
    """None unless the two usual orders differ, and its keys are shared in one."""
    keys = key_groups(site)
    usual = orders(keys) if keys and 0 < max(keys) < len(keys) - 1 else {}
    return next((name for name, order in usual.items() if order == keys), None)


def listed(heads: list[int]) -> str:
    return ",".join(map(str, heads[:MOST_SHOWN])) + "…" * (len(heads) > MOST_SHOWN)


def check_heads(site: Site) -> None:
    if site.q.stretch.having(MIXERS) and site.q.projections == site.k.projections:  # it blends q with k
        return
    check_groups(site)
    if not (site.is_set("joining=any") or site.v.is_shifted or site.v.channel_origins.several.any()):
        check_split_alike(site)
        check_order_of_joining(site)
    if "heads" not in site.occasion.settings and len(site.siblings) == 1:
        check_declared_count(site)


def check_groups(site: Site) -> None:
    keys = key_groups(site)
    values = groups(site, site.v.heads.amax(1, keepdim=True).expand(site.own_key.shape))
    stretches = site.k.stretch, site.v.stretch
    spreading = [
        step for name in ("repeat", "cat", "expand") for one in stretches for step in one.having({name})
    ]
    suspects = [*spreading, *reshapes(*stretches)]
    if keys and values and max(keys) == max(values) and keys != values:
        found = f"its heads read the key heads {listed(keys)}, but the value heads {listed(values)}"
        raise site.breach(found, "The keys and the values are not grouped alike", suspects)
    if keys and len(site.siblings) == 1:
        usual, pinned = orders(keys), site.occasion.conventions.get("grouping")
        if keys not in ([usual[pinned]] if pinned else usual.values()):
            found = f"its heads read the key heads {listed(keys)}, not {listed(usual[pinned or 'blocks'])}"
            setting = f"grouping={other}" if (other := grouping_of(site)) else ""
            raise site.breach(found, "The heads meet the keys of other heads", suspects, unless=setting)


def is_interleaved(vectors: Vectors) -> bool | None:
    """Whether its heads take turns among the rows of weights. None if it has no two heads to tell by."""
    channels, heads = vectors.channel_origins.label, vectors.heads
    if len(vectors.projections) != 1 or count_of(heads) < 2:
        return None
    return bool(channels[heads == 0].max() > distinct(channels[heads == 1])[0])


def check_split_alike(site: Site) -> None:
    interleaved, blocks = ([one for one in site.roles if is_interleaved(one) is so] for so in (True, False))
    if interleaved and blocks:
        found = (
            f"its {interleaved[0].noun} take every so many rows for a head, and its {blocks[0].noun} a run"
        )
        suspects = reshapes(min(interleaved, blocks, key=len)[0].stretch)
        raise site.breach(found, "The heads are not split alike", suspects, unless="joining=any")


def check_order_of_joining(site: Site) -> None:
    """Head by head, or else in the order in which the values were projected."""
    is_one_run = all(len(stream) == 1 for stream in site.v.streams.values())
    for joined in site.joined.values():
        head, channel = joined.head.amax(0), joined.channel.amax(0)
        known = (head >= 0) & (channel >= 0)
        head, channel = head[known], channel[known]
        is_next = channel.diff() > 0 if is_one_run else torch.tensor(True)
        by_head = (head.diff() > 0) | ((head.diff() == 0) & is_next)
        if not (by_head.all() or (channel.diff() >= 0).all()):
            found = f"the channels of its joined heads come from the heads {listed(head.tolist())}"
            suspects = reshapes(site.merging, site.v.stretch)
            raise site.breach(found, "The heads are not joined in order", suspects, unless="joining=any")


def check_declared_count(site: Site) -> None:
    """A differential layer has twice the heads that it declares."""
    found = declarations(site.module, names("heads"), (int,), configs=False)
    said, count = agreed([one for one in found if "." not in one.path]), count_of(site.q.heads)
    if said and count not in (0, said.value, 2 * said.value):
        seen = f"it has {count} heads of width {site.q.width}, against {said.reason.text}"
        cause = f"It declares {said.value} heads, but splits its channels among {count}"
        raise site.breach(seen, cause, reshapes(site.q.stretch), unless=f"heads={count}")
