"""The size of the exported vectors, and how many of the gallery's faults in forward values they catch.

Each entry is a port: it gets its inputs from the exported files, and the check's judge reads the files that
it writes. It runs the MUST cases without gradients that fit its own conventions and limits.

An entry has a fault in forward values if a call without gradients, dropout, unusual strides or ranks returns
values that break a MUST clause. Either a vector shows such a call, or the audit's laws do, with their
gradients turned off and the clauses in NOT_FORWARD left out. The gallery's own labels play no part.
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from attnspec.core.clauses import clause
from attnspec.core.errors import Rejected, Violation
from attnspec.core.options import EFFORTS
from attnspec.kinds.attention.cases import BROADCASTS
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.siglip.cases import Batch
from attnspec.loading.discovery import discover
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from attnspec.vectors.catalogue import recipes
from attnspec.vectors.check import judge
from attnspec.vectors.export import export
from attnspec.vectors.manifest import read_manifest
from attnspec.vectors.selection import KINDS, Selection
from gallery import entries
from gallery.judge import bound

# The traces' laws always differentiate, and their forward values are those of other laws.
NOT_FORWARD = (
    "gradient",
    "adjoint",
    "dropout",
    "strides",
    "inputs_unchanged",
    "stateless",
    "rank_",
    "traces",
    "shape",
)
FORMS = {recipe.id: recipe.case for recipe in recipes()}  # only to ask a subject whether it takes a case


def spellings(form):
    """The ways in which a harness could hand over the same mask and bias, the most direct first."""
    if not (form.mask or form.bias):
        return [form]
    own = form.bias_axes if form.bias or form.additive_mask else form.mask_axes
    fewer = [axes for axes in BROADCASTS if axes.rjust(4, "1") == own and axes != own]
    wider = [axes for axes in BROADCASTS if set(own) - {"1"} < set(axes)]
    encodings = (
        [form.mask_encoding] if form.additive_mask or not form.mask else ["bool", "number", "infinite"]
    )
    return [
        form.but(mask_encoding=encoding, mask_axes=axes, bias_axes=axes)
        for encoding in encodings
        for axes in (own, *fewer, *wider)
    ]


def offset_for(attend, case):
    """The offset to pass, or None where the subject's own corner is the case's."""
    corners = {"top_left", "bottom_right", "offset"}.intersection(case["features"])
    own, offsets = attend.conventions["causal"], set(case["options"]["offsets"])
    if own == "bottom_right" and attend.conventions["ragged_corner"] == "tensor":
        queries, keys = (case["inputs"][name]["shape"][2] for name in "qk")
        positional = case["options"]["causal"] or case["options"]["window"]
        fits = not positional or offsets == {keys - queries}
    else:
        fits = corners <= {own}
    if not fits and len(offsets) > 1:
        raise Rejected("it has no offset for each sample")
    return None if fits else offsets.pop()


def attention_results(attend, case, path):
    form = FORMS[case["id"]].but(offset=offset_for(attend, case))
    form = next(filter(attend.takes, spellings(form)), None)
    if form is None or (attend.conventions["grouping"] == "cycle" and "kv_groups" in form.features()):
        raise Rejected("outside its limits")
    tensors = load_file(path)
    given = {name: tensors[name].clone() for name in case["inputs"]}
    if form.additive_mask and "mask" in given:
        given["bias"] = torch.where(given.pop("mask"), given.get("bias", 0.0), -torch.inf).to(
            form.torch_dtype
        )
    sizes = zip("BHLS", (form.batch, form.heads, form.rows, form.keys), strict=True)
    shape = [size if axis in form.mask_axes else 1 for axis, size in sizes]
    given |= {name: given[name].expand(shape).contiguous() for name in ("mask", "bias") if name in given}
    options = {name: case["options"][name] for name in ("scale", "softcap", "causal")}
    window = case["options"]["window"] and tuple(case["options"]["window"])
    inputs = Inputs(**given, **options, window=window, offset=form.offset).formed(
        returns=tuple(name for name in case["results"] if name != "output"),
        **{name: getattr(form, name) for name in ("mask_encoding", "mask_axes", "bias_axes")},
    )
    result = attend(inputs)
    return {name: result[name].reshape(wanted["shape"]) for name, wanted in case["results"].items()}


def siglip_results(loss, case, path):
    conventions = loss.conventions
    own = {
        "normalise": conventions["normalisation"] == "inside",
        "log_temperature": conventions["temperature"] == "log",
    }
    if case["options"] != own or not loss.takes(FORMS[case["id"]]):
        raise Rejected("outside its limits")
    tensors = load_file(path)
    return {"loss": loss(Batch(**{name: tensors[name] for name in case["inputs"]})).loss}


def first_failure(subject, manifest, folder):
    """The id of the first case that fails, if any does, and the number that ran."""
    run, ran = {"attention": attention_results, "siglip": siglip_results}[subject.kind], 0
    for case in manifest.cases:
        if case["kind"] != subject.kind or case["level"] != "MUST" or "backward" in case["features"]:
            continue
        if case["dtype"] == "float64" and subject.conventions["float64_arithmetic"] == "float32":
            continue
        try:
            results = run(subject, case, manifest.folder / case["file"])
        except Rejected:
            continue
        except Violation:  # a wrong shape, which the check would refuse
            return case["id"], ran + 1
        ran += 1
        widened = {name: x.double().contiguous() for name, x in results.items()}
        save_file(widened, folder / f"{case['id']}.safetensors")
        if judge(manifest, case, folder).status != "pass":
            return case["id"], ran
    return None, ran


def forward_clause_broken_by(subject):
    for law in discover():
        forward = clause(law.clause).level == "MUST" and not any(word in law.clause for word in NOT_FORWARD)
        if law.kind == subject.kind and forward:
            cases = replace(law.cases, axes={**law.cases.axes, "grad": ("",)})
            if check(replace(law, cases=cases), subject).status == "fail":
                return law.clause
    return None


def outcome_of(entry, effort, manifest, folder):
    subject = bound(entry, effort=effort)
    with like_a_worker():
        failing, ran = first_failure(subject, manifest, folder)
        if entry.fault is None:
            return "false alarm" if failing else "right", failing or f"{ran} cases"
        if failing:
            return "caught", failing
        broken = forward_clause_broken_by(subject)
    return ("missed", f"breaks {broken}; {ran} cases") if broken else ("left out", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kind", choices=KINDS)
    parser.add_argument("--effort", choices=EFFORTS, default="standard", help="quick overlooks some misses")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these entries instead of all")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        cases, size = export(scratch / "vectors", Selection())
        print(f"{cases} cases, {size / 1e6:.1f} MB")
        manifest = read_manifest(scratch / "vectors")
        for kind in [asked.kind] if asked.kind else KINDS:
            counts = Counter()
            for entry in entries(kind):
                if not asked.only or entry.name in asked.only:
                    outcome, why = outcome_of(entry, asked.effort, manifest, scratch)
                    counts[outcome] += 1
                    print(f"{outcome:12}{entry.name:40}{entry.fault or '':28}{why}", flush=True)
            caught, alarms = counts["caught"], counts["false alarm"]
            print(
                f"{kind}: caught {caught} of {caught + counts['missed']} faults in forward values, "
                f"with {counts['left out']} other faults left out; "
                f"{alarms} false alarms on {alarms + counts['right']} right entries"
            )


if __name__ == "__main__":
    main()
