"""site.positions: queries and keys turn alike, and values do not turn. `frequencies.py` judges how far."""

import re
from itertools import combinations

import torch
from torch import Tensor

from attnspec.core.errors import Undecided
from attnspec.infer.declarations import declarations, name_of
from attnspec.infer.rotary.declared import promise_to_turn
from attnspec.infer.vocabulary import names
from attnspec.inside.replay import Mode
from attnspec.inside.sites.rules.frequencies import NOT_RELATIVE, Rotation, check_angles
from attnspec.inside.sites.site import Site, not_understood
from attnspec.inside.sites.suspects import PAIRING, making_of_tables, turning
from attnspec.inside.sites.turning import FAINT, Turn, equal_tokens, turn_of
from attnspec.inside.sites.vectors import Vectors
from attnspec.inside.tape import Step, Value, in_order, lines_of, upstream

GAINS_AFTER = re.compile("HunYuan")  # a published design: see hunyuan_v1_dense in transformers 5.27
COARSEST = 2.0**-6  # a table may have been rounded to 16 bits


def rotation_of(site: Site) -> Rotation | None:
    """None if nothing turns."""
    check_values(site)
    keys = turn_of(site.k, site.occasion.table_roundoff)
    if keys is None or not len(keys.moving):
        check_unturned(site)
        return None
    if not keys.is_a_rotation:
        if site.k.is_gated:
            return None
        raise not_a_rotation(site, site.k)
    if site.is_self_attention and not site.q.is_shifted:
        check_alike(site, keys)
    if not (site.is_set("gains=after_turning") or GAINS_AFTER.search(name_of(site.module))):
        check_gains_come_first(site)
    return check_angles(site, keys)


def says(site: Site, concept: str) -> bool:
    return any(one.value for one in declarations(site.occasion.root, names(concept), (bool, int, float)))


def check_values(site: Site) -> None:
    values = turn_of(site.v, site.occasion.table_roundoff)
    if values and len(values.moving) and not site.v.is_gated and not says(site, "turned_values_switch"):
        found = "with equal tokens, its values change with their position"
        cause = "The values are turned too, though only queries and keys should be"
        raise site.breach(found, cause, [*site.v.tables, site.pair.mix.step])


def drift(found: Tensor, vectors: Vectors, among: Tensor) -> float:
    """How far these (draws, N, vectors, ·) lie from the first of their head, `among` some of them."""
    same = (vectors.heads[:, :, None] == vectors.heads[:, None]) & among[:, None]
    first = found.gather(2, same.byte().argmax(-1)[None, ..., None].expand_as(found))
    return float((found - first)[:, among].abs().nan_to_num(torch.inf).max()) if among.any() else 0.0


def directions(found: Tensor) -> Tensor:
    """Without their lengths, since a temperature may grow with the position."""
    return torch.nn.functional.normalize(found, dim=-1)


def queries_turn(site: Site) -> bool:
    queries, roundoff = site.q, max(site.q.stretch.roundoff, site.occasion.table_roundoff)
    if queries.is_shifted or not queries.tables or queries.is_gated:
        return False
    return drift(directions(equal_tokens(queries)), queries, queries.in_first_stream) > 8 * FAINT * roundoff


def check_unturned(site: Site) -> None:
    if not site.is_self_attention or site.k.is_shifted or site.k.side.tensor.shape[1] < 2:
        return
    if queries_turn(site):
        cause = "The queries are turned by their positions, but the keys are not"
        raise site.breach(NOT_RELATIVE, cause, missing(site, site.k, site.q))
    is_a_part = any(one.k.tables for one in site.siblings if one is not site)  # of heads that partly turn
    if is_a_part or site.is_set("rotary=unused"):
        return
    if promise := promise_to_turn(site.occasion.root, site.owner.path):
        found, cause = (
            "its scores ignore the order of equal tokens",
            f"It turns neither q nor k, despite {promise.text}",
        )
        lines = making_of_tables(site.k)[:2] if holds_a_turn(site.k) else []
        raise site.breach(found, cause, turning(site.k), lines=lines, unless="rotary=unused")


def missing(site: Site, unturned: Vectors, turned: Vectors) -> list[Step]:
    """Where vectors that should have been turned may have missed it."""
    after = [step for step in unturned.stretch.steps if step.number > turned.tables[-1].number]
    return [*turning(unturned), *after[:1], site.pair.scores.step, *turned.tables]


def holds_a_turn(vectors: Vectors) -> bool:
    """Whether its tables hold the cosines and the sines of some angles."""
    tables = [value.tensor for value in vectors.table_values]
    real = combinations([table.float() for table in tables if table.is_floating_point()], 2)
    lengths = [table.abs() for table in tables if table.is_complex()]
    lengths += [cos.hypot(sin) for cos, sin in real if cos.shape == sin.shape and cos is not sin]
    return any(one.min() >= (1 - COARSEST) * one.max() for one in lengths)


def not_a_rotation(site: Site, vectors: Vectors) -> Exception:
    if site.occasion.gives_tables and site.occasion.frequencies is None and not holds_a_turn(vectors):
        return Undecided("its example's table holds no cosines and sines of any angles. Give it a real one")
    if says(site, "decaying_rotary_switch"):
        return not_understood("its rotary positions decay, as xPos does")
    # If both go wrong, it is in the code or the tables that they share.
    other = site.q if vectors is site.k else site.k
    turn = turn_of(other, site.occasion.table_roundoff)
    shared = set(lines_of(turning(other))) if turn and not turn.is_a_rotation else set()
    applying = sorted(turning(vectors), key=lambda step: shared.isdisjoint(step.lines[:1]))
    made = upstream(vectors.table_values, lambda step: step.name not in ("bmm", "mm"))
    making = [step for step in reversed(made) if step.pointwise or step.name in PAIRING]
    found = f"with equal tokens, the lengths of its {vectors.noun} change with their position"
    cause = "The positions do not rotate pairs of channels: a sign, a partner or a table is wrong"
    tables_are_wrong = shared and not holds_a_turn(vectors)
    return site.breach(found, cause, [*making, *applying] if tables_are_wrong else [*applying, *making])


def check_alike(site: Site, keys: Turn) -> None:
    """Turned back by the angles of its own key, each query of a head is the same."""
    matches = site.q.tokens[:, :, None] == keys.tokens[:, None]
    among, queries = matches.any(-1) & site.q.in_first_stream, equal_tokens(site.q)
    ratios = keys.ratios.gather(1, matches.byte().argmax(-1)[..., None].expand(-1, -1, len(keys.pairs)))

    def is_undone_by(ratios: Tensor) -> bool:
        back, turned = queries.clone(), keys.as_complex(queries) * ratios.conj()
        back[..., keys.pairs[:, 0]], back[..., keys.pairs[:, 1]] = turned.real, turned.imag
        allowed = 8 * FAINT * keys.roundoff + 2 * float(keys.angle_error.max())
        return drift(directions(back), site.q, among) <= allowed

    if is_undone_by(ratios):
        check_same_start(site, keys, matches[:, :, 0])
        return
    if not queries_turn(site):
        cause = "The keys are turned by their positions, but the queries are not"
        raise site.breach(NOT_RELATIVE, cause, missing(site, site.q, site.k))
    if (own := turn_of(site.q, site.occasion.table_roundoff)) and not own.is_a_rotation:
        raise not_a_rotation(site, site.q)
    how = "turn in opposite directions" if is_undone_by(ratios.conj()) else "do not turn alike"
    suspects = [*in_order({*site.q.tables, *site.k.tables}), *turning(site.q), *turning(site.k)]
    raise site.breach(NOT_RELATIVE, f"The queries and the keys {how}", suspects)


def check_same_start(site: Site, keys: Turn, first_queries: Tensor) -> None:
    """At position 0 nothing turns, so each channel comes from one row of weights."""
    if any(len(stream) > 1 for one in (site.q, site.k) for stream in one.streams.values()):
        return
    query = site.q.channel_origins.several.any(-1)[first_queries]
    key = site.k.channel_origins.several.any(-1)[site.k.tokens == keys.tokens[:, :1]]
    if query.numel() and query.all() != key.all():
        found = "only one of the first token's query and key is turned"
        cause = "A token's query and its key get different positions"
        raise site.breach(found, cause, [*site.q.tables, *site.k.tables])


def check_gains_come_first(site: Site) -> None:
    """A gain for each channel stretches a turned pair along fixed axes, so its length follows its angle."""

    def is_a_gain(value: Value) -> bool:
        return bool(value.learnt) and value.tensor.shape[-1:].numel() > 1

    for vectors in (site.q, site.k):
        gains = [step for step in vectors.after_tables if any(map(is_a_gain, step.inputs))]
        if not gains:
            continue
        lengths = vectors.of_equal_tokens(0, Mode.APART | Mode.LINEAR).norm(dim=-1, keepdim=True)
        if drift(lengths.log()[None], vectors, vectors.in_first_stream) > COARSEST:
            cause = "The gains of a norm are applied after the rotation"
            lines = site.own_line(gains[0])
            raise site.breach(NOT_RELATIVE, cause, gains, lines=lines, unless="gains=after_turning")
