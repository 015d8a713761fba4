"""Detects a subject's conventions. Probes use q = 0, so that a fault in the scores cannot sway them."""

from itertools import product
from typing import Any

import torch

from attnspec.core.reasons import by_api, by_fit
from attnspec.infer.attempt import attempt, refusal
from attnspec.kinds.attention import values
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.dropout import kept_weights
from attnspec.kinds.attention.probing.anchor import least_misfit, levelled, misfit
from attnspec.kinds.attention.probing.domain import Probes
from attnspec.kinds.attention.subject import Attend


def detect_always_causal(attend: Attend, anchor: AttentionCase) -> AttentionCase:
    conventions = attend.conventions
    if "causal" not in attend.signature.roles and "causality" not in conventions.pinned_by:
        case = levelled(attend, anchor)
        is_causal = misfit(attend, case) > 0 and (
            least_misfit(attend, case) == 0 or attempt(lambda: looks_back(attend, case), case).value
        )
        conventions["causality"] = "always" if is_causal else "optional"
    if conventions["causality"] == "always":
        attend.limits.always |= {"causal": True}
    if attend.limits.always.get("causal"):
        switched_off = refusal(attend, anchor.but(causal=False)) if "causal" in attend.roles else None
        attend.limits.refuse("non_causal", because=switched_off or by_fit("it is always causal"))
    return attend.adapt(anchor)


def looks_back(attend: Attend, case: AttentionCase) -> bool:
    """Whether the last query reads the later keys and the first does not, wherever the edge lies."""
    inputs = case.inputs()
    later = torch.arange(case.keys)[:, None] >= case.keys // 2
    changed = attend(inputs).output != attend(inputs.but(v=inputs.v + later)).output
    return bool(changed[:, :, -1].all() and not changed[:, :, 0].any())


def detect(attend: Attend, anchor: AttentionCase, probes: Probes) -> None:
    conventions = attend.conventions

    def probe(*features: str, **changes: Any) -> AttentionCase | None:
        """A case with these features, if the subject takes them together."""
        if not all(feature in probes for feature in features):
            return None
        fields = {name: value for feature in features for name, value in probes[feature].items()}
        case = attend.adapt(anchor.but(**fields | changes))
        return case if case.features().keys() >= set(features) and refusal(attend, case) is None else None

    def detect_on(name: str, case: AttentionCase | None) -> None:
        if case is not None:
            conventions.detect(name, lambda: misfit(attend, attend.adapt(case)))

    detect_on("grouping", grouped := probe("kv_groups"))
    if (
        grouped
        and misfit(attend, scored := grouped.but(scores="normal"))
        and not misfit(attend, scored.but(group=1))
    ):
        conventions["grouping"] = conventions.candidates("grouping")[0]  # its keys and values disagree
    corners = (
        probe("causal", "more_keys", offset=None),
        probe("causal", "more_keys", offset=None, queries=1),
    )
    detect_on("causal", corners[0] or probe("causal", "more_queries", offset=None) or corners[1])
    if (windowed := probe("window")) and conventions["window"] == "size":
        detect_window_size(attend, windowed)
    if "causal" not in conventions:
        detect_on("causal", probe("window", "more_keys"))
    if conventions["causal"] == "bottom_right" and "query_starts" not in attend.signature.roles:
        detect_on("ragged_corner", probe("causal", "lengths") or probe("window", "lengths"))
    if not {"query_lengths", "query_starts"} & attend.signature.roles.keys():
        detect_lengths_cover(attend, probe("lengths"))
    for name, dtype in {"float64_arithmetic": "float64", "float32_products": "float32"}.items():
        if attend.limits.allow(dtype) and (dtype == "float64" or attend.may_use_tf32()):
            detect_precision(attend, name, [probe(dtype, other, scores="normal") for other in probes])
    empty = [probe(name, mask="empty_rows") for name in ("bool_mask", "number_mask", "additive_mask")]
    if case := next(filter(None, empty), None):
        attempt(lambda: describe_empty_rows(attend, case), case)
    if (dropping := probe("dropout", keys=64, width=64)) and dropping.heads > 1:
        attempt(lambda: detect_shared_dropout(attend, dropping), dropping)
    if (flowing := probe("lse", "backward", scores="normal")) and attend.limits.allow("lse_backward"):
        attempt(lambda: detect_lse_gradient(attend, flowing), flowing)


def detect_window_size(attend: Attend, case: AttentionCase) -> None:
    conventions = attend.conventions
    readings = [
        {"window_edge": edge, "window_reach": reach}
        for edge, reach in product(
            conventions.candidates("window_edge"), conventions.candidates("window_reach")
        )
        if edge != "halved" or (reach == "both" and not case.causal)
    ]

    def misfit_under(reading: dict[str, str]) -> float:
        with conventions.supposing(**reading):
            return misfit(attend, attend.adapt(case))

    conventions.update(min(readings, key=misfit_under, default={}))


def detect_lengths_cover(attend: Attend, case: AttentionCase | None) -> None:
    """One tensor of lengths may end the queries of self-attention too."""
    if case is None:
        return
    attend.conventions.detect("lengths_cover", lambda: misfit(attend, attend.adapt(case)) and 1.0)
    if attend.conventions["lengths_cover"] == "both":
        attend.limits.refused.pop(frozenset(["query_lengths"]), None)
        attend.limits.refuse("lengths", "cross", because=by_fit("one length serves queries and keys"))


def detect_precision(attend: Attend, name: str, cases: list[AttentionCase | None]) -> None:
    """One coarser step on any path, such as a scale held in a float32 tensor, sets the precision."""
    conventions = attend.conventions
    if name in conventions.pinned_by:
        return
    fine, coarse = conventions.choices[name]

    def right(case: AttentionCase, reading: str) -> bool:
        with conventions.supposing(**{name: reading}):
            return attempt(lambda: attend.assert_agrees(case), case).failed is False

    plain = [case for case in cases if case and not case.dropout and case.dtype == fine]
    plain += [attend.adapt(case.but(width=width)) for case in plain[:1] for width in (24, 128)]
    conventions[name] = (
        coarse if any(not right(case, fine) and right(case, coarse) for case in plain) else fine
    )


def describe_empty_rows(attend: Attend, case: AttentionCase) -> None:
    inputs = case.inputs()
    output = attend(inputs).output
    empty = ~attend.expect(inputs).exact.has_keys
    uniform = attend.expect(inputs.but(mask=None, bias=None, causal=False)).output.only(empty)
    rows = torch.where(empty, output, 0)
    described = {"zeros": not rows.any(), "mean": uniform.admits(output), "nan": rows.isnan().any()}
    attend.conventions["empty_rows"] = next((name for name, fits in described.items() if fits), "other")


def detect_shared_dropout(attend: Attend, case: AttentionCase) -> None:
    if "dropout_heads" not in attend.conventions.pinned_by:
        kept, _ = kept_weights(attend, case)
        shared = kept.equal(kept[:, :1].expand_as(kept)) and not kept.all()
        attend.conventions["dropout_heads"] = "shared" if shared else "independent"


def detect_lse_gradient(attend: Attend, case: AttentionCase) -> None:
    """Only no gradient at all is a choice. A wrong one is a fault."""
    conventions = attend.conventions
    if "lse_gradient" not in conventions.pinned_by:
        result = attend(case.inputs())
        gradients = result.gradients({"lse": values.upstream(case, result["lse"], "lse")})
        conventions["lse_gradient"] = "flows" if any(x.any() for x in gradients.values()) else "stopped"
        # flash-attn 2 and 3 stop it and 4 does not, so that signature allows either.
        if conventions["lse_gradient"] == "stopped" and attend.signature.apis == ["flash-attn"]:
            conventions.pin("lse_gradient", "stopped", by_api("the signature of flash-attn"))
    if conventions["lse_gradient"] == "stopped":
        attend.limits.refuse("lse_backward", because=by_fit("no gradient flows through its log-sum-exp"))
