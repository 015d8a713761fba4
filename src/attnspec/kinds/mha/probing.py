"""Binds a module: its call form first, then its weights or those of the attention inside it."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from attnspec.core.errors import AuditError, Rejected, Undecided, Violation
from attnspec.core.options import Options
from attnspec.core.reasons import Reason, by_api, by_declaration, by_fit
from attnspec.infer.architecture import other_architecture
from attnspec.infer.attempt import attempt
from attnspec.infer.signatures import REQUIRED, parameters_of
from attnspec.inside.recorder import ANGLES
from attnspec.inside.sites.inspection import Inspection
from attnspec.inside.sites.summary import layers_of
from attnspec.inside.weights import awaits_a_call
from attnspec.kinds.mha import declared, form, masks, offers
from attnspec.kinds.mha.calls import Table
from attnspec.kinds.mha.cases import MhaCase
from attnspec.kinds.mha.first_call import first_call
from attnspec.kinds.mha.fit import UNKNOWN, Search
from attnspec.kinds.mha.formula import Fit, Formula
from attnspec.kinds.mha.inside import causality_of
from attnspec.kinds.mha.lazy import built
from attnspec.kinds.mha.sizes import learn_sizes
from attnspec.kinds.mha.storage import indices_of, is_matrix, matrices_in
from attnspec.kinds.mha.subject import MultiHead

T = TypeVar("T")
MOST_REWRITTEN = 64  # matrices, each of which costs a call


def resembles(thing: Any) -> bool:
    """A module that takes q, k and v may hold one table and still be plain attention."""
    if not isinstance(thing, nn.Module):
        return False
    required = sum(default is REQUIRED for default in parameters_of(thing).values())
    return matrices_in(thing) >= (1 if required < 3 else 2)


def unprobed(thing: Any, options: Options) -> MultiHead:
    return MultiHead(built(thing, options) if awaits_a_call(thing) else thing, options)


def probed(thing: Any, options: Options, causal: Reason | None = None) -> MultiHead:
    subject = unprobed(thing, options)
    if causal:
        subject.conventions.pin("causality", "always", causal)
    anchor = probe(subject)
    inspection = look_inside(subject, anchor)
    if not causal and inspection and may_owe_causality(subject) and (inherited := causality_of(inspection)):
        return probed(thing, options, inherited)
    settle_architecture(subject, anchor, inspection)

    def try_the_rest() -> MhaCase:
        offers.try_the_rest(subject, anchor)
        return anchor

    working(try_the_rest, anchor)
    offers.list_offers(subject)
    offers.note_spare_results(subject, anchor)
    subject.notes[:0] = [described(subject.formula)] if subject.formula else []
    return subject


def look_inside(subject: MultiHead, anchor: MhaCase) -> Inspection | None:
    """A table's shape does not tell how its angles are laid out, so a broken rotation may be ours."""
    spelling, case = subject.caller.spelling, subject.adapt(anchor.but(length=17, sites=True))
    if subject.conventions["architecture"] == "other" or not subject.limits.allow("sites"):
        return None

    def under(table: Table | None) -> Inspection | None:
        spelling.table = table
        subject.inspections.clear()
        return attempt(lambda: subject.inspect(case), case).value

    tables = spelling.table.lookalikes() if spelling.table and not subject.formula else [spelling.table]
    likeliest = []
    for table in tables:
        if (inspection := under(table)) is None:
            continue
        if table is None or len(tables) == 1 or not inspection.endings("positions", Violation):
            return inspection
        # A module that takes cosines of its table expects angles.
        takes_angles = any(step.name in ANGLES for step in inspection.graph.tape.steps)
        likeliest += [table] * (table.holds_angles == takes_angles)
    return under([*likeliest, *tables][0])


def may_owe_causality(block: MultiHead) -> bool:
    return block.conventions["causality"] == "never" and "causality" not in block.conventions.pinned_by


def settle_architecture(subject: MultiHead, anchor: MhaCase, inspection: Inspection | None) -> None:
    """A declaration excuses only what is no softmax: a `FusedLinearAttention` may be one."""
    conventions, limits = subject.conventions, subject.limits
    has_sites = bool(inspection and inspection.sites)
    if not (subject.formula or has_sites):
        if said := other_architecture(subject.module):
            conventions.pin("architecture", "other", said)
        elif inspection and inspection.others and not inspection.unseen():
            conventions.pin("architecture", "other", by_declaration("the names of its parts"))
    if conventions.setdefault("architecture", "softmax") == "other":
        for feature in ("formula", "sites"):
            limits.refuse(feature, because=conventions.pinned_by["architecture"])
    if inspection and has_sites:
        subject.found_layers = layers_of(inspection)
        subject.caveats += inspection.caveats()
        if not subject.formula:
            limits.refuse(
                "formula", because=by_fit("it is more than one formula, so each site in it is judged")
            )
    elif subject.formula:
        limits.refuse("sites", because=by_fit("its operations are opaque, so the formula judges the whole"))
    elif limit := subject.limit_on("sites") and subject.limit_on("formula"):
        subject.caveats.append(f"judged by the laws alone, not by the formula ({limit.because.text})")
    else:
        subject.unexplained = subject.unexplained or UNKNOWN.format("no attention was found in it")
        require_attention(subject, anchor)


def require_attention(subject: MultiHead, anchor: MhaCase) -> None:
    has_roles = subject.roles.keys() & {"mask", "padding", "causal", "keys"}
    if subject.options.kind or has_roles or declared.speaks_of_attention(subject.module):
        return
    reached = working(lambda: form.reach(subject, subject.adapt(anchor.but(length=17)), 0), anchor)[0, 1:]
    if not reached.all():
        sort = (
            "a local layer, such as a convolution"
            if reached.any()
            else "a layer that treats each token alone"
        )
        raise AuditError(f"It seems to be {sort}, not attention. To judge it as attention, pass --as mha.")


def working(step: Callable[[], T], case: MhaCase) -> T:
    """A step of probing that makes only calls like one that the module took."""
    outcome = attempt(step, case)
    if outcome.value is None:
        why = f"it {outcome.refusal}" if outcome.refusal else outcome.violation
        raise AuditError(f"The module took one call, but on a like one {why}. Fix that first.")
    return outcome.value


def probe(subject: MultiHead) -> MhaCase:
    """Fill in how it is called and the formula of the whole, and return a plain case that it takes."""
    pin_conventions(subject)
    # 16 bits are too coarse to tell architectures apart.
    first = MhaCase(dtype="float64" if subject.own_dtype == "float64" else "float32")
    anchor = working(lambda: find_call(subject, first), first)
    if subject.conventions["architecture"] != "other" and subject.limits.allow("formula"):
        fitting = subject.adapt(anchor.but(length=8))
        attempt(lambda: find_formula(subject, fitting), fitting)
    return anchor


def find_call(subject: MultiHead, anchor: MhaCase) -> MhaCase:
    anchor = first_call(subject, anchor)
    in_tf32 = subject.conventions["float32_products"] == "tf32"  # which is as coarse as 16 bits
    if in_tf32 and not form.refusal(subject, anchor.but(dtype="float64")):
        anchor = anchor.but(dtype="float64")
    anchor = form.find_context(subject, anchor)
    learn_sizes(subject, anchor)
    masks.find_unnamed_flag(subject, anchor)
    form.find_rule(subject, anchor)
    anchor = subject.adapt(anchor)
    subject.plain = frozenset({*anchor.features(), subject.own_dtype, "formula"})
    masks.find_masks(subject, anchor)
    masks.find_causal_flag(subject, anchor)
    subject.idle = idle_matrices(subject, anchor)
    return anchor


def find_formula(subject: MultiHead, case: MhaCase) -> None:
    beyond = subject.caller.spelling.beyond_the_formula
    subject.unexplained = UNKNOWN.format(beyond or "it takes too few calls to be fitted")
    if beyond:
        return
    try:
        subject.hold_to(fit_of(subject, case))
        subject.unexplained = ""
    except Undecided as doubt:
        subject.unexplained = str(doubt)


def fit_of(subject: MultiHead, case: MhaCase) -> Fit:
    """A table's shape does not tell how its angles are laid out, so a misfit may be ours."""
    spelling, doubts, faulty = subject.caller.spelling, [], []
    tables = [*spelling.table.lookalikes()] if spelling.table else [None]
    for table in tables:
        spelling.table = table
        try:
            fit = (search := Search(subject, case)).owed(*search.fitted())
        except Undecided as doubt:
            doubts.append(doubt)
            continue
        except Rejected as rejection:
            doubts.append(Undecided(UNKNOWN.format(f"while it was fitted, it {rejection.reason}")))
            continue
        if not fit.cause:
            return fit
        faulty.append((spelling.table, fit))
    if not faulty:
        spelling.table = tables[0]
        raise doubts[0]
    spelling.table, fit = faulty[0]
    return fit


def pin_conventions(subject: MultiHead) -> None:
    caller, conventions = subject.caller, subject.conventions
    if said := declared.batch_first(subject.module):
        conventions.pin("layout", "batch_first" if said.value else "sequence_first", said.reason)
    if {"key_padding_mask", "need_weights", "attn_mask"} <= caller.defaults.keys():
        for name in ("mask", "padding"):
            conventions.pin(name, "block", by_api("nn.MultiheadAttention's signature"))
    if caller.like_transformers:
        conventions.pin("grouping", "blocks", by_api("transformers' signature"))


def idle_matrices(subject: MultiHead, anchor: MhaCase) -> list[str]:
    """Those that can be rewritten with no change in any bit. Many tokens reach every expert of a mixture."""
    long = subject.adapt(anchor.but(length=33))
    cases = dict.fromkeys(
        [long, subject.adapt(long.but(context=7)) if subject.limits.allow("context") else long]
    )
    runs = [(case, scene := subject.scene(case), subject.streams(case, scene)) for case in cases]
    matrices = [(name, index) for name, index in indices_of(subject.module).items() if is_matrix(index)]
    idle = []
    for name, index in matrices[:MOST_REWRITTEN]:
        values = subject.values.clone()
        values[index] = values[index.flatten().roll(1)].view(index.shape)
        if all(subject.streams(case, scene, values).equal(before) for case, scene, before in runs):
            idle.append(name)
    return idle


def described(formula: Formula) -> str:
    design = formula.design
    facts = [f"{design.heads} heads" + f" on {design.kv_heads} KV heads" * (design.kv_heads != design.heads)]
    if design.scale:
        facts.append(f"the scale {design.scale:.4g}, from {formula.fit.scale_source}")
    if rotary := design.rotary:
        facts.append(f"rotary on {rotary.width or 'all'} channels, {rotary.pairing}, base {rotary.base:g}")
    if design.alibi:
        facts.append("ALiBi")
    if design.sinks:
        facts.append("a sink for each head")
    if design.norm:
        facts.append(f"QK {'LayerNorm' if design.norm.centred else 'RMSNorm'}, whose gains were held at 1")
    places = (
        f"{role} in {name}" + f" from element {at}" * (at > 0) for role, (name, at) in formula.owners.items()
    )
    return f"{', '.join(facts)}; {', '.join(places)}"
