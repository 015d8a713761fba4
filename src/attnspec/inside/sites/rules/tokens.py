"""site.tokens: no reshape mixes the tokens, on the way to a site or back from it."""

import torch
from torch import Tensor

from attnspec.inside.replay import MIXERS, NOWHERE, Mode, Stretch
from attnspec.inside.sites.products import Projection
from attnspec.inside.sites.site import Site
from attnspec.inside.sites.suspects import reshapes
from attnspec.inside.sites.vectors import SHIFTS, Vectors, distinct, picked, token_label, varies
from attnspec.inside.tape import Call, Value, downstream

RESHAPED = "A reshape stands where a transpose belongs, or a transpose takes the wrong axes"
KEEP_ORDER = {"view", "unsafe_view", "clone", "to_copy", "unsqueeze", "squeeze", "native_layer_norm"}


def check_tokens(site: Site) -> None:
    for vectors in site.roles:
        if not vectors.is_shifted:
            check_vectors(site, vectors)
    for projection in dict.fromkeys(one for vectors in site.roles for one in vectors.projections):
        check_between_projections(site, projection)
    check_weights_meet_their_values(site)
    check_heads_are_joined(site)
    for call in list(site.owner.lineage())[
        :2
    ]:  # a block may cut its tokens into windows, and join them again
        check_results_return_to_their_tokens(site, call)


def check_vectors(site: Site, vectors: Vectors) -> None:
    origins, noun, suspects = vectors.token_origins, vectors.noun, reshapes(vectors.stretch)
    if (varies(origins.label, -1) | origins.several.any(-1)).any():
        raise site.breach(f"one of its {noun} is made of several tokens", RESHAPED, suspects)
    if vectors is not site.q and varies(vectors.heads, 1).any():
        raise site.breach(f"the {noun} that one query meets belong to different heads", RESHAPED, suspects)
    divides = vectors.stretch.having({"div", "rsqrt", "native_layer_norm", "native_group_norm"})
    sums_a_window = vectors.stretch.having({"constant_pad_nd", "unfold"})  # a convolution by hand
    if vectors.norms and divides and not sums_a_window:
        check_norms(site, vectors)


def check_norms(site: Site, vectors: Vectors) -> None:
    mode, noun = Mode.PLAIN | Mode.LINEAR, vectors.noun
    if vectors.tokens_under(mode).several.any():
        cause = "A norm runs along the tokens, not along the channels"
        raise site.breach(f"each of its {noun} depends on other tokens", cause, vectors.norms)
    first = min(vectors.channels, default=NOWHERE)
    moves = {
        one.result.value: one.columns() + site.graph.first_channel[one] == first
        for one in vectors.projections
    }
    moved = {value: value.tensor.cpu() + move for value, move in moves.items()}
    changed = vectors.made_from(moved, mode) != vectors.made_from({v: v.tensor for v in moves}, mode)
    # A turn alone takes a channel to its partner.
    if changed[vectors.heads > 0].any() and changed.sum(-1).max() <= 2 < vectors.width:
        cause = "A norm runs along the heads, not along the channels"
        raise site.breach(
            f"a channel of its {noun} changes other heads, but not its own", cause, vectors.norms
        )


def check_between_projections(site: Site, projection: Projection) -> None:
    """Where one projection reads another's tokens at their width, as under latent or pooled keys."""
    makers = site.graph.makers(projection.given.value, site.owner)[0] if projection.given else []
    if (
        projection.given
        and len(makers) == 1
        and makers[0].result.tensor.shape == projection.given.tensor.shape
    ):
        way = Stretch([makers[0].result.value], [projection.given.value], site.graph.is_between)
        if (
            not way.having(SHIFTS)
            and varies(projection.given.arrange(followed(way, makers[0].rows())), 1).any()
        ):
            raise site.breach(
                f"what {projection.name} reads as one token holds several", RESHAPED, reshapes(way)
            )


def check_weights_meet_their_values(site: Site) -> None:
    weighing, between = site.weighing, reshapes(site.pair.between)
    if varies(weighing.query, -1).any() or weighing.several.any():
        raise site.breach("one row of its weights holds the scores of several queries", RESHAPED, between)
    keys, values = site.of_keys(site.k.tokens), site.v.tokens[:, None]
    lengths = [{count for count, _ in one.streams} for one in (site.k, site.v)]
    is_comparable = lengths[0] == lengths[1] and not (site.k.is_shifted or site.v.is_shifted)
    if is_comparable and ((keys != values) & (keys >= 0) & (values >= 0)).any():
        suspects = reshapes(site.v.stretch, site.k.stretch, site.pair.between)
        cause = "The keys and the values are not in the same order"
        raise site.breach("the weight of one token multiplies the value of another", cause, suspects)
    if varies_for(site.of_rows(site.q.heads), site.of_keys(site.k.heads).amax(-1)):
        suspects = reshapes(site.q.stretch, site.k.stretch)
        raise site.breach("the queries of one head meet the keys of several", RESHAPED, suspects)
    queries = site.of_rows(site.q.tokens)
    has_strangers = ((queries >= 0) & ~(queries[..., None] == values).any(-1)).any()
    # Keys that come in chunks leave most queries out of each.
    is_whole = len(site.siblings) == 1 and distinct(values).equal(distinct(queries))
    if site.is_self_attention and is_comparable and is_whole and has_strangers:
        suspects = reshapes(site.q.stretch, site.k.stretch)
        raise site.breach("a query meets the keys of another sample", RESHAPED, suspects)


def varies_for(names: Tensor, labels: Tensor) -> bool:
    """Whether some name goes with two labels."""
    known = (names >= 0) & (labels >= 0)
    pairs = names[known] * (labels.max() + 1) + labels[known]
    return len(distinct(pairs)) > len(distinct(names[known]))


def check_heads_are_joined(site: Site) -> None:
    if site.merging.having(MIXERS):
        return
    suspects, cause = (
        reshapes(site.merging, site.q.stretch),
        "The heads are joined without being transposed back",
    )
    for joined in site.joined.values():
        if varies(joined.token, 1).any() and not site.merging.having({"constant_pad_nd", "roll"}):
            raise site.breach("one row of its joined heads holds several tokens", cause, suspects)
        if varies(joined.head, 0).any():
            raise site.breach("one channel of its joined heads holds several heads", cause, suspects)


def followed(stretch: Stretch, labels: Tensor) -> Tensor:
    """The labels of its one source, at its one target."""
    [source], [target] = stretch.sources, stretch.targets
    keeps_order = all(step.pointwise or step.reduces or step.name in KEEP_ORDER for step in stretch.steps)
    if keeps_order and labels.numel() == target.tensor.numel():
        return labels.view(target.tensor.shape)
    return stretch.trace({source: labels})[target].label


def check_results_return_to_their_tokens(site: Site, call: Call) -> None:
    for projection in (stream[0] for stream in site.q.streams.values() if not site.q.is_shifted):
        makers, entering = site.graph.makers(projection.given.value, call) if projection.given else ([], [])
        if projection.given and entering and not makers:
            tokens = max(entering, key=lambda value: value.tensor.numel())
            way_in = Stretch([tokens], [projection.given.value], site.graph.is_between)
            if not way_in.having(SHIFTS - {"roll"}):
                check_round_trip(site, call, projection, way_in)


def check_round_trip(site: Site, call: Call, projection: Projection, way_in: Stretch) -> None:
    assert projection.given
    shape = way_in.sources[0].tensor.shape
    places = projection.given.arrange(followed(way_in, torch.arange(shape.numel()).view(shape)))
    if places.numel() != shape.numel() or (places < 0).any():
        return
    axes = sum(varies(index, 1).any() for index in coordinates(places, shape))
    if axes > 1 and places.shape[1] in shape:
        if not way_in.having({"roll"}):
            found = "what it projects as one token lies along no axis of its input"
            raise site.breach(found, RESHAPED, reshapes(way_in))
        return
    before = torch.full((shape.numel(),), NOWHERE)
    before[places] = token_label(torch.arange(len(places)), len(places))[:, None]
    for taker, joined in site.joined.items():
        if (result := place_of_return(site, call, taker.result.value, shape)) is None:
            continue
        way_out = Stretch([taker.result.value], [result], site.graph.is_between)
        after = picked(joined.token.amax(1), followed(way_out, taker.rows())).flatten()
        is_own = torch.isin(after, before).any() and not way_out.having(MIXERS)
        if is_own and ((after != before) & (after >= 0)).any():
            suspects = reshapes(way_out, way_in, site.merging, site.q.stretch)
            cause = "The tokens are not put back as they were taken apart"
            raise site.breach("the result for one token comes back in the place of another", cause, suspects)


def coordinates(places: Tensor, shape: torch.Size) -> list[Tensor]:
    return [places // shape[axis + 1 :].numel() % size for axis, size in enumerate(shape)]


def place_of_return(site: Site, call: Call, result: Value, shape: torch.Size) -> Value | None:
    """Where a result has its input's shape again: as it is added to that, or as the call returns it."""
    steps = downstream([result], lambda step: site.graph.is_between(step) and call.holds(step))
    values = [result, *(value for step in steps for value in step.results)]
    sums = [s.results[0] for s in steps if s.name == "add" and sum(value.live for value in s.inputs) == 2]
    ends = [*sums, *(value for value in call.returned if value in values)]
    return next((value for value in ends if value.tensor.shape == shape), None)
