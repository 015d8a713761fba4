"""The fixed cases for the SigLIP loss."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from attnspec.core.options import DTYPES
from attnspec.kinds.siglip import traces as siglip_traces
from attnspec.kinds.siglip.cases import SiglipCase
from attnspec.vectors.catalogue.recipe import BOTH_SIZES, SINGLE, USUAL, WIDE, Recipe, seed_of


def siglip(
    name: str, clause: str, note: str, dtypes: Iterable[str] = SINGLE, **fields: Any
) -> Iterator[Recipe]:
    """The case under each convention, since rounding the inputs keeps one from standing for another."""
    base = {"n": 8, "width": 8, "rows": "normal", "t": 3.0, "bias": -1.0}
    for temperature, (rows, normalisation), dtype in product(
        ("log", "linear"), {"raw": "inside", "unit": "caller"}.items(), dtypes
    ):
        case = SiglipCase(dtype=dtype, seed=seed_of(name)).but(**base | fields)
        if normalisation == "inside" or case.lengths == "drawn":
            conventions = {"temperature": temperature, "normalisation": normalisation}
            yield Recipe(
                f"siglip-{name}-{temperature}-{rows}-{dtype}", f"siglip.{clause}", note, case, conventions
            )


def losses() -> Iterator[Iterable[Recipe]]:
    for name, trace in siglip_traces.TRACES.items():
        short = f"trace-{name.removeprefix('siglip_')}"
        yield siglip(short, "traces", trace.note, DTYPES, trace=name)
        yield siglip(f"{short}-gradients", "traces", trace.note, WIDE, trace=name, grad="all")
    yield siglip("plain", "loss", "A wrong divisor, label or sign of the bias.", DTYPES)
    note = "An intermediate in a coarser format. Short sums keep the bound tight."
    yield siglip("one-pair", "loss", note, DTYPES, n=1, width=2)
    note = "Matches and mismatches that are weighted differently."
    yield siglip("start", "loss", note, USUAL, n=17, rows="matched", t=10.0, bias=-10.0)
    yield siglip("duplicates", "loss", "Labels that are taken from the similarities.", rows="duplicates")
    note = "A sigmoid that underflows before its logarithm, or a temperature that is clamped."
    yield siglip("opposite", "loss", note, DTYPES, n=3, rows="opposite", t=2000.0, bias=-200.0)
    note = "An exponential that overflows, or logits that are clamped."
    yield siglip("large-logits", "loss", note, USUAL, rows="same_sign", t=117.0, bias=2.5)
    note = "Scalars that are read as the rows' dtype."
    yield siglip("float32-scalars", "loss", note, USUAL[1:], float32_scalars=True)
    for lengths in "stretched", "short", "long":
        note = "A tower that is not normalised, or a large epsilon in the length."
        yield siglip(f"rows-{lengths}", "row_length", note, BOTH_SIZES, lengths=lengths)
    note = "A sum that is accumulated in 16 bits, and stalls."
    yield siglip("sums", "loss", note, USUAL[1:], n=130, width=2)
    for n, dtypes in {33: SINGLE, 130: WIDE, 513: WIDE, 1025: WIDE}.items():
        note = "A last chunk that is dropped or overweighted, or matches on every chunk's diagonal."
        yield siglip(f"chunks-{n}", "chunks", note, dtypes, n=n, width=3, rows="matched")
    note = "A gradient that misses a tower, the temperature or the normalisation."
    yield siglip("gradients", "tower_gradients", note, USUAL, grad="all")
    note = "A form that cancels, so that a small loss is noise."
    yield siglip("tiny-loss", "tiny_loss", note, rows="axes", t=40.0, bias=-20.0)
