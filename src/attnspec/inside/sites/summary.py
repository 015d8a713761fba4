"""What was found in each distinct layer, in a few labelled lines."""

from collections import defaultdict

from attnspec.core.contract import Layer
from attnspec.inside.replay import MIXERS
from attnspec.inside.sites.heads import count_of, grouping_of
from attnspec.inside.sites.inspection import Inspection, folded
from attnspec.inside.sites.positions import Rotation, base_of, spelt
from attnspec.inside.sites.scale import Measured, width_of
from attnspec.inside.sites.sight import bias_of, sight_of, slopes_of, sort_of_bias
from attnspec.inside.sites.site import Site
from attnspec.inside.sites.softmax import normalisers


def layers_of(inspection: Inspection) -> list[Layer]:
    paths = defaultdict(list)
    for site in inspection.sites:
        paths[tuple(facts_of(inspection, site).items())].append(site.owner.path or type(site.module).__name__)
    layers: dict[str, Layer] = {}
    for facts, alike in paths.items():
        name = folded(alike)
        name += f" (site {sum(other.startswith(name) for other in layers) + 1})" * (name in layers)
        layers[name] = Layer(name, facts)
    return list(layers.values())


def facts_of(inspection: Inspection, site: Site) -> dict[str, str]:
    """A fact is left out if its clause fails, since the finding then says what was measured."""

    def holds(rule: str) -> bool:
        return not isinstance(inspection.outcome(rule, site), Exception)

    if not holds("form"):
        return {"sort": "two products, but no softmax over the keys"}
    facts = {
        "heads": heads_of(site) if holds("tokens") else "",
        "width": f"{width_of(site)}" + f", and {site.v.width} for values" * (site.v.width != width_of(site)),
        "scale": scale_in_words(inspection.outcome("scale", site)) if holds("scale") else "",
        "sees": sight_in_words(site) if holds("weights") else "",
        "positions": positions_of(site, inspection.outcome("positions", site))
        if holds("positions") and holds("weights")
        else "",
        "also": ", ".join(extras_of(site)) if holds("weights") else "",
    }
    return {label: text for label, text in facts.items() if text}


def heads_of(site: Site) -> str:
    heads, shared = count_of(site.q.heads), count_of(site.v.heads)
    grouping = (
        f", shared in {'a cycle' if order == 'cycle' else 'blocks'}" if (order := grouping_of(site)) else ""
    )
    return f"{heads or shared or ''}" + f" on {shared} KV head{'s' * (shared > 1)}{grouping}" * (
        0 < shared < heads
    )


def scale_in_words(scale: Measured) -> str:
    if scale.value is None:
        return scale.source
    if scale.source == "on cosines":
        return f"{scale.value:.4g}, on cosines"
    return f"{scale.value:.4g}" + (
        f", from {scale.source}" if scale.source[:1].isalpha() else f" = 1/√width{scale.source}"
    )


def sight_in_words(site: Site) -> str:
    if not site.is_self_attention:
        return "another sequence" if site.q.streams and site.k.streams else ""
    if (sight := sight_of(site)) is None:
        return "its keys in pieces"
    (back, ahead), last = sight.reach, len(sight.seen) - 1
    if not sight.is_a_band:
        return f"its own run of {sight.chunk} tokens" if sight.chunk else "a pattern of its own"
    if back == last:
        return {0: "itself and every earlier token", last: "every token"}.get(
            ahead, f"the past and {ahead} ahead"
        )
    return f"itself and the {back} before" + f" and {ahead} after" * bool(ahead)


def positions_of(site: Site, rotation: Rotation | None) -> str:
    words = []
    if rotation:
        turned = 2 * len(rotation.promises[0].frequencies if rotation.promises else rotation.turn.pairs)
        if rotation.promises:
            scheme = rotation.promises[0].words
        elif rotation.frequencies is None:
            scheme = "on a grid"
        else:
            base = base_of(rotation.frequencies)
            scheme = (
                f"base {base:.3g}, not declared" if base else f"frequencies {spelt(rotation.frequencies)}"
            )
        words.append(f"rotary on {turned} channels, {rotation.turn.pairing}, {scheme}")
    if (bias := bias_of(site)) is not None:
        sort = sort_of_bias(site)
        words.append("ALiBi" if sort == "fixed" and slopes_of(site, bias) is not None else f"a bias, {sort}")
    return "; ".join(words) or "none inside it"


def extras_of(site: Site) -> list[str]:
    weighing = site.weighing
    found = {
        f"scores capped at {(weighing.curve and weighing.curve.cap) or 0:.4g}": weighing.curve
        and weighing.curve.cap,
        "sinks": normalisers(site) and weighing.has_sink[weighing.visible.any(-1)].any(),
        "scores mixed across heads": weighing.mixes_heads,
    }
    for vectors in site.roles:
        found[f"a norm on {vectors.noun}"] = bool(vectors.norms)
        found[f"a convolution or pool on {vectors.noun}"] = bool(vectors.stretch.having(MIXERS))
        found[f"an activation on {vectors.noun}"] = bool(vectors.activations)
    return [words for words, holds in found.items() if holds]
