"""site.positions, continued: the angles are the positions times the frequencies that are declared."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from attnspec.core.reasons import by_fit
from attnspec.infer.rotary.declared import Promise, promised_pairing, promised_width, promises
from attnspec.inside.sites.grids import grids
from attnspec.inside.sites.site import Site, not_understood
from attnspec.inside.sites.suspects import making_of_tables, turning
from attnspec.inside.sites.turning import FAINT, Turn
from attnspec.inside.tape import upstream

NOT_RELATIVE = "with equal tokens, a score does not depend on i − j alone"
GIVEN = "the table that it was given"
MOST_SHOWN = 8  # frequencies


@dataclass(frozen=True)
class Rotation:
    """What was measured of a site that keeps the clause."""

    turn: Turn
    frequencies: Tensor | None  # None on a grid
    promises: list[Promise]  # those that it keeps


def check_angles(site: Site, keys: Turn) -> Rotation:
    occasion, counted = site.occasion, torch.arange(keys.tokens.shape[1]).double()
    given = occasion.positions
    positions = given.double() if given is not None and len(given) == len(counted) else counted
    measured = keys.frequencies_along(positions)
    may_be_a_grid = not occasion.is_decoder and positions is counted
    if may_be_a_grid and (measured is None or not occasion.on_a_line) and is_on_a_grid(keys):
        return Rotation(keys, None, [])
    said = promised(site, keys, int(positions[-1]))
    kept = [one for one in said if has_frequencies(keys, one.frequencies, positions)]
    if measured is None and not kept:
        if may_be_a_grid and not (said and occasion.on_a_line):
            raise not_understood("its rotary angles follow neither a line nor a grid")
        if keys.frequencies_along(counted) is not None:
            raise site.breach(NOT_RELATIVE, "It ignores the positions that it is given", site.k.tables)
        cause = "The angles are not the position times a frequency"
        raise site.breach(NOT_RELATIVE, cause, [], lines=making_of_tables(site.k))
    if said and not kept and measured is not None:
        raise wrong_frequencies(site, said, measured)
    check_pairing(site, keys)
    return Rotation(keys, kept[0].frequencies if kept else measured, kept)


def promised(site: Site, keys: Turn, last: int) -> list[Promise]:
    """Each reading of what it declares, for a call whose last position is this."""
    occasion, width = site.occasion, site.k.width
    if occasion.frequencies is not None:
        return [Promise(occasion.frequencies, 1.0, GIVEN, by_fit(GIVEN))]
    is_learnt = any(value.learnt for step in upstream(site.k.table_values) for value in step.inputs)
    if occasion.gives_tables or is_learnt:
        return []
    # A slow pair may not have been seen to move, but a table has an entry for each channel or each pair.
    possible = range(2 * len(keys.pairs), width + 1, 2)
    tabled = {n * size for table in site.k.table_values for size in table.tensor.shape[-1:] for n in (1, 2)}
    said = promised_width(occasion.root, site.owner.path, width)
    widths = [said[0]] if said else [one for one in possible if one in tabled] or possible
    place = occasion.root, site.owner.path
    return [one for turned in widths for one in promises(*place, turned, width, last + 1, occasion.settings)]


def has_frequencies(keys: Turn, frequencies: Tensor, positions: Tensor) -> bool:
    """In either direction, since a model that turns backwards is the same one with its pairs exchanged."""
    angles = (positions - positions[0])[:, None] * frequencies
    order = angles.abs().amax(0).argsort(descending=True, stable=True)
    seen, unseen = order[: len(keys.pairs)].msort(), order[len(keys.pairs) :]
    if len(seen) < len(keys.pairs) or (angles[:, unseen].abs() > 8 * FAINT * keys.roundoff).any():
        return False
    return any(keys.follows(sign * positions[:, None] * frequencies[seen]) for sign in (1, -1))


def is_on_a_grid(keys: Turn) -> bool:
    def fits(prefix: int, places: Tensor) -> bool:
        rows, columns = (places[-1] + 1).tolist()
        angles = places[:, 1:] * keys.steps(prefix, columns)
        if rows > 1:
            angles = angles + places[:, :1] * keys.steps(prefix, rows, columns)
        return keys.follows(angles, slice(prefix, None))

    return len(keys.tokens[0]) < 3 or any(fits(*grid) for grid in grids(len(keys.tokens[0])))


def check_pairing(site: Site, keys: Turn) -> None:
    pinned = site.occasion.conventions.get("pairing")
    said = promised_pairing(site.occasion.root, site.owner.path)
    pairing, source = (pinned, "--set") if pinned else (said[0], said[1].text) if said else (None, "")
    if pairing not in (None, keys.pairing) and len(keys.pairs) > 1:
        found = "channel {} turns with channel {}".format(*keys.pairs[0].tolist())
        cause = f"It pairs {keys.pairing}, but {source} promises {pairing}"
        raise site.breach(found, cause, turning(site.k)[::-1], unless=f"pairing={keys.pairing}")


def base_of(frequencies: Tensor) -> float | None:
    """If they fall from 1 by a steady ratio, to the digits that are shown, the base that gives them."""
    sizes = frequencies.abs()
    if len(sizes) < 2 or not math.isclose(sizes[0], 1, rel_tol=1e-3) or not 0 < sizes[1] < 1:
        return None
    powers = sizes[1] ** torch.arange(len(sizes))
    return float(f"{sizes[1] ** -len(sizes):.3g}") if torch.allclose(sizes, powers, 1e-2, 1e-6) else None


def spelt(frequencies: Tensor) -> str:
    shown = [f"{float(one):.4g}" for one in frequencies.abs()]
    return ", ".join(shown if len(shown) <= MOST_SHOWN else [*shown[:4], "…", *shown[-3:]])


def wrong_frequencies(site: Site, said: list[Promise], measured: Tensor) -> Exception:
    promise = next((one for one in said if len(one.frequencies) == len(measured)), said[-1])
    found = f"its pairs turn by {spelt(measured)} a step; {promise.words} gives {spelt(promise.frequencies)}"
    cause, setting = "Its frequencies are not those that are promised", ""
    if len(promise.frequencies) < len(measured):
        cause = f"It turns {2 * len(measured)} channels, where {2 * len(promise.frequencies)} are promised"
    elif base := base_of(measured):
        cause = f"It has the plain frequencies of base {base:g}, not those that are promised"
        setting = f"rotary_base={base:g} --set rotary_scaling=none"
    elif len(measured) > 1 and base_of(measured / measured[0]):
        factor = 1 / abs(float(measured[0]))
        cause = f"It divides every frequency by {factor:.4g}, as linear scaling does, which is not promised"
    cause += f" by {promise.reason.text}"
    return site.breach(found, cause, site.k.tables, lines=making_of_tables(site.k), unless=setting)
