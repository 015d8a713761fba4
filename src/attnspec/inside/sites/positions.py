"""site.positions: queries and keys turn alike, by the angles that are declared, and values do not turn."""

import math
import re
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from attnspec.core.errors import Undecided
from attnspec.core.reasons import by_fit
from attnspec.infer.declarations import declarations, name_of
from attnspec.infer.rotary.declared import (
    Promise,
    promise_to_turn,
    promised_pairing,
    promised_width,
    promises,
)
from attnspec.infer.vocabulary import names
from attnspec.inside.replay import Mode
from attnspec.inside.sites.grids import grids
from attnspec.inside.sites.site import Site
from attnspec.inside.sites.turning import FAINT, Turn, equal_tokens, in_first_stream, turn_of
from attnspec.inside.sites.vectors import Vectors
from attnspec.inside.source_lines import lines_that_assign
from attnspec.inside.tape import Step, Value, downstream, in_order, lines_of, upstream

UNUSED = "if that is intended, pass --set rotary=unused."
GAINS_AFTER = re.compile("HunYuan")  # a published design: see hunyuan_v1_dense in transformers 5.27
COMPUTING = ("neg", "cat", "stack", "flip", "index", "mm", "bmm", "roll", "repeat", "repeat_interleave")


@dataclass(frozen=True)
class Rotation:
    """What was measured of a site that keeps this clause."""

    turn: Turn
    frequencies: Tensor | None  # None on a grid
    promises: list[Promise]  # those that it keeps


def says(site: Site, concept: str) -> bool:
    return any(one.value for one in declarations(site.occasion.root, names(concept), (bool, int, float)))


def tables_of(vectors: Vectors) -> list[Value]:
    return [value for step in vectors.tables for value in vectors.stretch.constants(step)]


def applying(vectors: Vectors) -> list[Step]:
    """The steps that turn it: those with a table, and then those that pair its channels or add the halves."""
    first = [step for step in vectors.stretch.steps if step.name in COMPUTING]
    later = downstream([step.results[0] for step in vectors.tables], set(vectors.stretch.steps).__contains__)
    sums = [step for step in later if step.name in ("add", "sub")]
    return [*vectors.tables, *sums, *first]


def making(site: Site, vectors: Vectors) -> list[str]:
    """The lines that make its tables: those that ran in the constructor, and then those that ran now."""
    steps = upstream(tables_of(vectors))
    holders = dict.fromkeys([*(step.call.module for step in steps if step.call.module), site.module])
    built = [line for module in holders for line in lines_that_assign(module, names("frequency_attribute"))]
    ran = [step for step in steps if step.name in ("mul", "div", "pow", "reciprocal", *COMPUTING)]
    return [*built[:1], *lines_of(ran), *built[1:]]


def rotation_of(site: Site) -> Rotation | None:
    """Raises if the site breaks the clause."""
    values, keys = (
        turn_of(site.v, site.occasion.table_roundoff),
        turn_of(site.k, site.occasion.table_roundoff),
    )
    is_gated = any(value.live for value in tables_of(site.v))
    if values and len(values.moving) and not is_gated and not says(site, "turned_values_switch"):
        cause = "The values are turned too, though only queries and keys should be."
        raise site.breach(
            "with equal tokens, its values change with their position",
            cause,
            [site.pair.mix.step, *site.v.tables][::-1],
        )
    if keys is None or not len(keys.moving):
        check_unturned(site)
        return None
    if not keys.is_a_rotation:
        if any(value.live for value in tables_of(site.k)):  # a gate
            return None
        raise not_a_rotation(site, site.k)
    if site.is_self_attention and not site.q.is_shifted:
        check_alike(site, keys)
    check_gains_come_first(site)
    return check_angles(site, keys)


def check_gains_come_first(site: Site) -> None:
    """A gain for each channel stretches a turned pair along fixed axes, so its length follows its angle."""
    if site.occasion.conventions.get("gains") == "after_turning" or GAINS_AFTER.search(name_of(site.module)):
        return
    for vectors in (site.q, site.k):
        later = downstream(
            [step.results[0] for step in vectors.tables], set(vectors.stretch.steps).__contains__
        )
        gains = [
            s
            for s in later
            if s.name != "add" and any(v.learnt and v.tensor.shape[-1:].numel() > 1 for v in s.inputs)
        ]
        lengths = (
            vectors.of_equal_tokens(0, Mode.APART | Mode.LINEAR).norm(dim=-1, keepdim=True) if gains else None
        )
        if lengths is not None and not is_steady(
            torch.cat([lengths, lengths * 0 + lengths.mean()], -1)[None],
            vectors,
            in_first_stream(vectors),
            2**-7,
        ):
            cause = "The gains of a norm are applied after the rotation; if that is intended, pass --set gains=after_turning."
            raise site.breach(
                "with equal tokens, a score does not depend on i − j alone",
                cause,
                gains,
                *gains[0].lines[:2][::-1],
            )


def moves(vectors: Vectors, roundoff: float) -> bool:
    """Whether the direction of a head's vectors changes with their position."""
    if vectors.is_shifted or not vectors.tables:
        return False
    return not is_steady(equal_tokens(vectors), vectors, in_first_stream(vectors), FAINT * 8 * roundoff)


def is_steady(found: Tensor, vectors: Vectors, among: Tensor, allowed: Tensor | float) -> bool:
    """Whether all these vectors of one head point one way. A temperature may grow with the position."""
    directions = found / found.norm(dim=-1, keepdim=True)
    same = (vectors.heads[:, :, None] == vectors.heads[:, None]) & among[:, None]
    first = directions.gather(2, same.byte().argmax(-1)[None, ..., None].expand_as(found))
    return bool(((directions - first).abs() <= allowed)[:, among].all())


def check_unturned(site: Site) -> None:
    occasion = site.occasion
    if not site.is_self_attention or site.k.is_shifted or site.k.side.tensor.shape[1] < 2:
        return
    if moves(site.q, max(site.q.stretch.roundoff, occasion.table_roundoff)):
        cause = "The queries are turned by their positions, but the keys are not."
        raise site.breach(
            "with equal tokens, a score depends on i but not on j", cause, entering(site, site.k)
        )
    if occasion.conventions.get("rotary") != "unused" and (
        promise := promise_to_turn(occasion.root, site.owner.path)
    ):
        if any(
            one.k.tables for one in site.siblings if one is not site
        ):  # it has the unturned part of a head
            return
        cause = f"It turns neither q nor k, despite {promise.text}; {UNUSED}"
        suspects = applying(site.k) or [site.pair.scores.step]
        lines = making(site, site.k)[:2] if site.k.tables and is_a_table(site.k) else []
        raise site.breach("with equal tokens, its scores ignore their order", cause, suspects, lines=lines)


def entering(site: Site, vectors: Vectors) -> list[Step]:
    """Where vectors that should have been turned may have missed it."""
    other = site.q if vectors is site.k else site.k
    after = [step for step in vectors.stretch.steps if step.number > max(s.number for s in other.tables)]
    return [*applying(vectors), *after[:1], site.pair.scores.step, *other.tables]


def is_a_table(vectors: Vectors) -> bool:
    """Whether what multiplies it holds the cosines and the sines of some angles."""
    tables = [value.tensor for value in tables_of(vectors)]
    lengths = [t.abs() for t in tables if t.is_complex()]
    lengths += [
        a.float().hypot(b.float())
        for a, b in product(tables, tables)
        if a.shape == b.shape and a is not b and a.is_floating_point()
    ]
    return any(one.max() - one.min() <= one.max() / 64 for one in lengths)  # as near as 16 bits hold them


def not_a_rotation(site: Site, vectors: Vectors) -> Exception:
    if site.occasion.gives_tables and site.occasion.frequencies is None and not is_a_table(vectors):
        return Undecided("its example's table holds no cosines and sines of any angles. Give it a real one")
    if says(site, "decaying_rotary_switch"):
        return Undecided(
            "its rotary positions decay, as xPos does. To judge it by the laws alone, pass --set architecture=other"
        )
    found = f"with equal tokens, the lengths of its {vectors.noun} change with their position"
    cause = "The positions do not rotate pairs of channels: a sign, a partner or a table is wrong."
    other = site.q if vectors is site.k else site.k
    shared = (
        set(lines_of(applying(other))) if (turn := turn_of(other, 0)) and not turn.is_a_rotation else set()
    )
    # If both go wrong, it is in the code or the tables that they share.
    suspects = sorted(applying(vectors), key=lambda step: shared.isdisjoint(step.lines[:1]))
    tables = upstream(tables_of(vectors), lambda step: step.name not in ("bmm", "mm", "outer"))
    spread = [step for step in reversed(tables) if step.pointwise or step.name in COMPUTING]
    return site.breach(
        found, cause, [*suspects, *spread] if is_a_table(vectors) or not shared else [*spread, *suspects]
    )


def check_alike(site: Site, keys: Turn) -> None:
    """Turned back by the angles of its own key, each query of a head is the same."""
    matches = site.q.tokens[:, :, None] == keys.tokens[:, None]
    among, queries = matches.any(-1) & in_first_stream(site.q), equal_tokens(site.q)
    ratios = keys.ratios.gather(1, matches.byte().argmax(-1)[..., None].expand(-1, -1, len(keys.pairs)))

    def is_undone_by(ratios: Tensor) -> bool:
        back, turned = queries.clone(), keys.as_complex(queries) * ratios.conj()
        back[..., keys.pairs[:, 0]], back[..., keys.pairs[:, 1]] = turned.real, turned.imag
        return is_steady(back, site.q, among, 8 * FAINT * keys.roundoff + 2 * keys.angle_error.max())

    found = "with equal tokens, a score does not depend on i − j alone"
    if is_undone_by(ratios):
        return check_same_start(site, keys, matches)
    if not moves(site.q, keys.roundoff):
        raise site.breach(
            found, "The keys are turned by their positions, but the queries are not.", entering(site, site.q)
        )
    if (own := turn_of(site.q, keys.roundoff)) and not own.is_a_rotation:
        raise not_a_rotation(site, site.q)
    cause = (
        "The queries and the keys turn in opposite directions."
        if is_undone_by(ratios.conj())
        else "The queries and the keys do not turn alike."
    )
    suspects = in_order({*site.q.tables, *site.k.tables})
    raise site.breach(found, cause, [*suspects, *applying(site.q), *applying(site.k)])


def check_same_start(site: Site, keys: Turn, matches: Tensor) -> None:
    """At position 0 nothing turns, so each channel comes from one row of weights."""
    if any(len(stream) > 1 for one in (site.q, site.k) for stream in one.streams.values()):
        return
    first_query = site.q.channel_origins.several.any(-1)[matches[:, :, 0]]
    first_key = site.k.channel_origins.several.any(-1)[site.k.tokens == keys.tokens[:, :1]]
    if first_query.numel() and (first_query.all() != first_key.all()):
        cause = "A token's query and its key get different positions."
        raise site.breach(
            "only one of the first token's query and key is turned", cause, [*site.q.tables, *site.k.tables]
        )


def readings(site: Site, keys: Turn, last: int) -> list[Promise]:
    """A slow pair may not have moved enough to be seen, so more may turn than were measured."""
    occasion, width = site.occasion, site.k.width
    said = promised_width(occasion.root, site.owner.path, width)
    # A table has an entry for each turned channel, or for each pair.
    tabled = [n * size for table in tables_of(site.k) for size in table.tensor.shape[-1:] for n in (1, 2)]
    possible = range(2 * len(keys.pairs), width + 1, 2)
    widths = [said[0]] if said else [one for one in possible if one in tabled] or possible
    return [
        one
        for turned in widths
        for one in promises(occasion.root, site.owner.path, turned, width, last + 1, occasion.settings)
    ]


def has_frequencies(keys: Turn, frequencies: Tensor, positions: Tensor) -> bool:
    """In either direction, since a model that turns backwards is the same one with its pairs exchanged."""
    angles = (positions - positions[0])[:, None] * frequencies
    seen = angles.abs().amax(0).argsort(descending=True, stable=True)[: len(keys.pairs)].sort().values
    unseen = [pair for pair in range(len(frequencies)) if pair not in seen]
    if len(seen) < len(keys.pairs) or (angles[:, unseen].abs() > FAINT * 8 * keys.roundoff).any():
        return False
    return any(keys.follows(sign * positions[:, None] * frequencies[seen]) for sign in (1, -1))


def check_angles(site: Site, keys: Turn) -> Rotation:
    occasion, count = site.occasion, keys.tokens.shape[1]
    is_given = occasion.positions is not None and len(occasion.positions) == count
    positions = (
        occasion.positions.double()
        if is_given and occasion.positions is not None
        else torch.arange(count).double()
    )
    frequencies = keys.steps(0, count)
    is_even = keys.follows(torch.arange(count)[:, None] * frequencies)
    is_on_a_line = occasion.on_a_line and (is_even or is_given or occasion.is_decoder)
    if not is_on_a_line and (is_even or is_on_a_grid(keys)):
        return Rotation(keys, None, [])
    if occasion.frequencies is not None:
        said = [
            Promise(
                occasion.frequencies,
                1.0,
                "the table that it was given",
                by_fit("the table that it was given"),
            )
        ]
    else:
        said = [] if occasion.gives_tables else readings(site, keys, int(positions[-1]))
    kept = [one for one in said if has_frequencies(keys, one.frequencies, positions)]
    if said and not kept:
        raise wrong_frequencies(site, keys, said, frequencies[0, 0] if is_even else None)
    if not (said or is_even or is_given):
        if not occasion.is_decoder:
            raise Undecided(
                "its rotary angles follow neither a line nor a grid. To judge it by the laws alone, pass --set architecture=other"
            )
        cause = "The angles are not the position times a frequency."
        raise site.breach(
            "with equal tokens, a score does not depend on i − j alone", cause, [], lines=making(site, site.k)
        )
    pairing = promised_pairing(occasion.root, site.owner.path)
    if (
        pairing
        and pairing[0] != keys.pairing
        and len(keys.pairs) > 1
        and "pairing" not in occasion.conventions
    ):
        cause = f"It pairs {keys.pairing}, but {pairing[1].text} promises {pairing[0]}; if that is intended, pass --set pairing={keys.pairing}."
        raise site.breach(
            f"channel {int(keys.pairs[0, 0])} turns with channel {int(keys.pairs[0, 1])}",
            cause,
            applying(site.k)[::-1],
        )
    return Rotation(keys, frequencies[0, 0] if is_even else None, kept)


def is_on_a_grid(keys: Turn) -> bool:
    for prefix, places in grids(keys.tokens.shape[1]):
        rows, columns = (places[-1] + 1).tolist()
        angles = places[:, 1:] * keys.steps(prefix, columns)
        angles = angles + places[:, :1] * keys.steps(prefix, rows, columns) if rows > 1 else angles
        if keys.follows(angles, slice(prefix, None)):
            return True
    return False


def base_of(frequencies: Tensor) -> float | None:
    """If they fall from 1 by a steady ratio, the base that gives them."""
    sizes = frequencies.abs()
    if len(sizes) < 2 or not math.isclose(sizes[0], 1, rel_tol=1e-3) or not 0 < sizes[1] < 1:
        return None
    powers = sizes[1] ** torch.arange(len(sizes))
    return float(sizes[1] ** -len(sizes)) if torch.allclose(sizes, powers, rtol=1e-2, atol=1e-6) else None


def spelt(frequencies: Tensor) -> str:
    shown = [f"{float(one):.4g}" for one in frequencies.abs()]
    return ", ".join(shown if len(shown) <= 8 else [*shown[:4], "…", *shown[-3:]])


def wrong_frequencies(site: Site, keys: Turn, said: list[Promise], measured: Tensor | None) -> Exception:
    promise = next((one for one in said if len(one.frequencies) == len(keys.pairs)), said[-1])
    lines = making(site, site.k)
    if measured is None or (
        site.occasion.positions is not None
        and has_frequencies(keys, promise.frequencies, torch.arange(keys.tokens.shape[1]).double())
    ):
        cause = (
            "It ignores the positions that it is given."
            if measured is not None
            else f"Its angles are not the position times the frequencies of {promise.words}."
        )
        return site.breach(
            "its keys do not turn by the angles of their positions", cause, site.k.tables, lines=lines
        )
    found = (
        f"its pairs turn by {spelt(measured)} a position; {promise.words} gives {spelt(promise.frequencies)}"
    )
    if len(promise.frequencies) < len(measured):
        cause = f"It turns {2 * len(measured)} channels, where {2 * len(promise.frequencies)} are declared."
    elif base := base_of(measured):
        cause = f"It uses plain frequencies of base {base:.4g}, against {promise.reason.text}; if that is intended, pass --set rotary_base={base:.4g} and --set rotary_scaling=none."
    elif len(measured) > 1 and base_of(measured / measured[0]):
        cause = f"It divides every frequency by {1 / abs(float(measured[0])):.4g}, as linear scaling does, against {promise.reason.text}."
    else:
        cause = f"Its frequencies are not those of {promise.reason.text}."
    return site.breach(found, cause, site.k.tables, lines=lines)
