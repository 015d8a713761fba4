"""What was found in each distinct layer, in a few labelled lines."""

from collections import defaultdict
from collections.abc import Iterator

from attnspec.core.contract import Layer
from attnspec.inside.replay import MIXERS
from attnspec.inside.sites.inspection import Inspection, folded
from attnspec.inside.sites.rules.frequencies import Rotation, base_of, spelt
from attnspec.inside.sites.rules.heads import grouping_of
from attnspec.inside.sites.rules.scale import Measured
from attnspec.inside.sites.sight import bias_of, sight_of, slopes_of, sort_of_bias
from attnspec.inside.sites.site import Site
from attnspec.inside.sites.vectors import count_of


def layers_of(inspection: Inspection) -> list[Layer]:
    paths = defaultdict(list)
    for site in inspection.sites:
        facts = tuple((label, text) for label, text in facts_of(inspection, site) if text)
        paths[facts].append(site.owner.path or type(site.module).__name__)
    layers: dict[str, Layer] = {}
    for facts, alike in paths.items():
        name = folded(alike)
        name += f" (site {sum(other.startswith(name) for other in layers) + 1})" * (name in layers)
        layers[name] = Layer(name, facts)
    return list(layers.values())


def facts_of(inspection: Inspection, site: Site) -> Iterator[tuple[str, str]]:
    """A fact is left out if its clause fails, since the finding then says what was measured."""
    if not inspection.holds("form", site):
        yield "sort", "two products, but no softmax over the keys"
    if not inspection.holds("tokens", site):
        return
    yield "heads", heads_of(site)
    yield "width", f"{site.width}" + f", and {site.v.width} for values" * (site.v.width != site.width)
    if inspection.holds("scale", site):
        yield "scale", scale_in_words(inspection.outcome("scale", site))
    if inspection.holds("weights", site):
        yield "sees", sight_in_words(site)
        if inspection.holds("positions", site):
            found = rotation_in_words(inspection.outcome("positions", site)), bias_in_words(site)
            yield "positions", "; ".join(filter(None, found)) or "none inside it"
        yield "also", ", ".join(extras_of(site))


def heads_of(site: Site) -> str:
    heads, shared = count_of(site.q.heads), count_of(site.v.heads)
    if not 0 < shared < heads:
        return str(heads or shared or "")
    order = {"blocks": ", shared in blocks", "cycle": ", shared in a cycle", None: ""}[grouping_of(site)]
    return f"{heads} on {shared} KV head{'s' * (shared > 1)}{order}"


def scale_in_words(measured: Measured | None) -> str:
    if measured is None or measured.scale is None:
        return "learnt" if measured else ""
    value, source = measured.scale.value, measured.scale.source
    why = ", on cosines" if measured.on_cosines else f", from {source}" if source else " = 1/√width"
    return f"{value:.4g}{why}" + f", and a rotary factor of {measured.boost:.4g}" * (measured.boost != 1)


def sight_in_words(site: Site) -> str:
    if not site.is_self_attention:
        return "another sequence" if site.q.streams and site.k.streams else ""
    if (sight := sight_of(site)) is None:
        return "its keys in pieces"
    (back, ahead), last = sight.reach, len(sight.seen) - 1
    if not sight.is_a_band:
        return f"its own run of {sight.chunk} tokens" if sight.chunk else "a pattern of its own"
    if back == last and ahead in (0, last):
        return (
            f"all {last + 1} tokens tried"
            if ahead
            else f"itself and all before it, of {last + 1} tokens tried"
        )
    return f"itself and the {back} before" + f" and {ahead} after" * bool(ahead)


def rotation_in_words(rotation: Rotation | None) -> str:
    if rotation is None:
        return ""
    frequencies, scheme = rotation.frequencies, "on a grid"
    if rotation.promises:
        scheme = rotation.promises[0].words
    elif frequencies is not None:
        base = base_of(frequencies)
        scheme = f"base {base:g}, not declared" if base else f"frequencies {spelt(frequencies)}"
    turned = 2 * len(rotation.turn.pairs if frequencies is None else frequencies)
    return f"rotary on {turned} channels, {rotation.turn.pairing}, {scheme}"


def bias_in_words(site: Site) -> str:
    if (bias := bias_of(site)) is None:
        return ""
    return f"a bias, {sort_of_bias(site)}" if slopes_of(site, bias) is None else "ALiBi"


def extras_of(site: Site) -> Iterator[str]:
    weighing = site.weighing
    if weighing.curve and weighing.curve.cap:
        yield f"scores capped at {weighing.curve.cap:.4g}"
    if site.pair.normalisers and weighing.has_sink[weighing.visible.any(-1)].any():
        yield "sinks"
    if weighing.mixes_heads:
        yield "heads that are mixed or subtracted"
    for what, roles in {
        "a norm": [one for one in site.roles if one.norms],
        "a convolution or pool": [one for one in site.roles if one.stretch.having(MIXERS)],
        "an activation": [one for one in site.roles if one.activations],
    }.items():
        if roles:
            yield f"{what} on {' and '.join(one.noun for one in roles)}"
