"""Binds a module: its call form first, then its weights or those of the attention inside it."""

from typing import Any

from torch import nn

from attnspec.core.errors import AuditError, Misshapen, Rejected, Undecided
from attnspec.core.options import Options
from attnspec.core.reasons import Reason, by_api, by_declaration, by_fit
from attnspec.core.trial import trial
from attnspec.infer.signatures import REQUIRED, parameters_of
from attnspec.inside.weights import awaits_a_call
from attnspec.kinds.mha import form
from attnspec.kinds.mha.cases import MhaCase
from attnspec.kinds.mha.fit import Search
from attnspec.kinds.mha.formula import Formula
from attnspec.kinds.mha.lazy import built
from attnspec.kinds.mha.storage import indices_of, is_matrix, lazy_widths, matrices_of
from attnspec.kinds.mha.subject import MultiHead

MOST_PARTS = 4  # of a block, tried as its attention
MOST_REWRITTEN = 64  # matrices, each of which costs a call


def matrices_in(module: nn.Module) -> int:
    return len(matrices_of(module)) + len(lazy_widths(module))


def resembles(thing: Any) -> bool:
    """A module that takes q, k and v may hold one table and still be plain attention."""
    if not isinstance(thing, nn.Module):
        return False
    required = sum(default is REQUIRED for default in parameters_of(thing).values())
    return matrices_in(thing) >= (1 if required < 3 else 2)


def unprobed(thing: Any, options: Options) -> MultiHead:
    return MultiHead(built(thing, options) if awaits_a_call(thing) else thing, options)


def probed(thing: Any, options: Options) -> MultiHead:
    subject = bound(unprobed(thing, options))
    where = ""
    if subject.formula is None:
        where, subject.formula = attention_inside(subject)
    if (formula := subject.formula) and hides_its_rule(subject, formula.subject):
        subject = bound(unprobed(thing, options), causality=("always", by_fit("the attention inside it")))
        subject.formula = formula
    if subject.formula:
        subject.notes.insert(0, where + described(subject.formula))
    caller = subject.caller
    subject.unexercised = [n for n in caller.defaults if n not in (*caller.roles.values(), *caller.sources)]
    return subject


def hides_its_rule(block: MultiHead, attention: MultiHead) -> bool:
    """A block whose only attention is causal owes causality, whatever its other parts let through."""
    rules = (block.conventions["causality"], attention.conventions["causality"])
    return (
        rules == ("never", "always") and block.layers == 1 and "causality" not in block.conventions.pinned_by
    )


def bound(subject: MultiHead, **pins: tuple[str, Reason]) -> MultiHead:
    pin_conventions(subject, pins)
    # 16 bits are too coarse to tell architectures apart.
    anchor = MhaCase(dtype="float64" if subject.own_dtype == "float64" else "float32")
    with trial(anchor):
        anchor = form.find_widths(subject, anchor)
        in_tf32 = subject.conventions["float32_products"] == "tf32"  # which is as coarse as 16 bits
        if in_tf32 and not form.refusal(subject, anchor.but(dtype="float64")):
            anchor = anchor.but(dtype="float64")
        try:
            form.find_layout(subject, anchor)
            anchor = form.find_context(subject, anchor)
            subject.learn_lengths(anchor.but(dtype=subject.dtypes[0]))
            form.find_rule(subject, anchor)
            anchor = subject.adapt(anchor)
            subject.plain = frozenset(anchor.features())
            form.find_masks(subject, anchor)
            form.find_hint(subject, anchor)
            subject.idle = idle_matrices(subject, anchor)
        except (Rejected, Misshapen) as reason:
            raise AuditError(
                f"The module took one call, but on a like one {reason}. Fix that first."
            ) from None
        try:
            subject.formula = Search(subject, subject.adapt(anchor.but(length=8))).formula()
        except (Undecided, Rejected, Misshapen) as reason:
            subject.unexplained = str(reason)
    return subject


def pin_conventions(subject: MultiHead, pins: dict[str, tuple[str, Reason]]) -> None:
    caller, conventions = subject.caller, subject.conventions
    if isinstance(batch_first := getattr(subject.module, "batch_first", None), bool):
        pins["layout"] = (
            "batch_first" if batch_first else "sequence_first",
            by_declaration("its own attribute"),
        )
    if {"key_padding_mask", "need_weights", "attn_mask"} <= caller.defaults.keys():
        pins |= dict.fromkeys(("mask", "padding"), ("block", by_api("nn.MultiheadAttention's signature")))
    if caller.like_transformers:
        pins["grouping"] = ("blocks", by_api("transformers' signature"))
    for name, (value, source) in pins.items():
        if name not in conventions.pinned_by:
            conventions.pin(name, value, source)


def idle_matrices(subject: MultiHead, anchor: MhaCase) -> list[str]:
    """Those that can be rewritten with no change in any bit. Many tokens reach every expert of a mixture."""
    long = subject.adapt(anchor.but(length=33))
    cases = dict.fromkeys([long, long.but(context=7) if subject.limits.allow("context") else long])
    runs = [(case, scene := subject.scene(case), subject(case, scene)) for case in cases]
    matrices = [(name, index) for name, index in indices_of(subject.module).items() if is_matrix(index)]
    idle = []
    for name, index in matrices[:MOST_REWRITTEN]:
        values = subject.values.clone()
        values[index] = values[index.flatten().roll(1)].view(index.shape)
        if all(subject(case, scene, values).equal(before) for case, scene, before in runs):
            idle.append(name)
    return idle


def attention_inside(block: MultiHead) -> tuple[str, Formula | None]:
    """The first part of a block that has a known architecture."""
    parts = [(name, part) for name, part in block.module.named_modules() if name and matrices_in(part) > 1]
    callable_parts = [
        (name, part) for name, part in parts if not isinstance(part, nn.ModuleList | nn.ModuleDict)
    ]
    for name, _ in callable_parts[:MOST_PARTS]:
        try:
            formula = bound(block.part(name)).formula
        except AuditError:
            continue
        if formula:
            return f"the oracle judges its part {name} alone: ", formula
    return "", None


def described(formula: Formula) -> str:
    design = formula.design
    facts = [f"{design.heads} heads" + f" on {design.kv_heads} KV heads" * (design.kv_heads != design.heads)]
    if design.scale:
        facts.append(f"its declared scale {design.scale:.4g}")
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
