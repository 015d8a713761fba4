"""Runs every check that needs a GPU, and writes docs/field-gpu.md."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import attnspec
from attnspec.core.errors import AuditError
from attnspec.report.model import Report
from field.evidence import ROOT
from field.page import table

SUBJECTS = "field.gpu_subjects"
INTRODUCTION = """# Field report: GPUs

`python -m field.gpu --device {device}` wrote this page, with torch {torch} on {card}.
Each verdict is from one audit at quick effort and seed 0, in a process of its own."""


@dataclass(frozen=True)
class GpuCheck:
    title: str
    target: str
    verdict: str = "conforms"
    passes: tuple[str, ...] = ()  # clauses that must have been judged, since a verdict may leave some out
    cuda_only: bool = False

    def surprise(self, report: Report) -> str:
        if report.verdict != self.verdict:
            failed = [check.clause for check in report.checks if check.status == "fail"]
            return f"should be {self.verdict}" + f"; fails {', '.join(failed)}" * bool(failed)
        unjudged = [clause for clause in self.passes if report[clause].status != "pass"]
        return f"did not pass {', '.join(unjudged)}" if unjudged else ""


OUTPUT, LOSS = ("mha.output", "mha.gradients"), ("decoder.loss", "decoder.ignored")
CHECKS = [
    GpuCheck("SDPA, math backend", f"{SUBJECTS}:backend('MATH')"),
    GpuCheck("SDPA, flash backend", f"{SUBJECTS}:backend('FLASH_ATTENTION')", cuda_only=True),
    GpuCheck("SDPA, efficient backend", f"{SUBJECTS}:backend('EFFICIENT_ATTENTION')", cuda_only=True),
    GpuCheck("SDPA, cuDNN backend", f"{SUBJECTS}:backend('CUDNN_ATTENTION')", cuda_only=True),
    GpuCheck("a function that uses the current card", f"{SUBJECTS}:on_the_current_card"),
    GpuCheck("a module", f"{SUBJECTS}:Heads", passes=OUTPUT),
    GpuCheck("a module of convolutions", f"{SUBJECTS}:Heads(convolves=True)", passes=OUTPUT),
    GpuCheck("a decoder with undeclared limits", f"{SUBJECTS}:Decoder", passes=LOSS),
    GpuCheck("the same, unable to run on a CPU", f"{SUBJECTS}:Decoder(needs_device=True)", passes=LOSS),
    GpuCheck("a SigLIP loss", f"{SUBJECTS}:siglip"),
    GpuCheck("a module in TF32", f"{SUBJECTS}:in_tf32(Heads())", passes=OUTPUT, cuda_only=True),
    GpuCheck(
        "the same with no scale", f"{SUBJECTS}:in_tf32(Heads(scaled=False))", "violates", cuda_only=True
    ),
    GpuCheck("a decoder in TF32", f"{SUBJECTS}:in_tf32(Decoder())", passes=LOSS, cuda_only=True),
    GpuCheck("a SigLIP loss in TF32", f"{SUBJECTS}:in_tf32(siglip)", cuda_only=True),
]


def row(check: GpuCheck, device: str, audit: Callable[..., Report]) -> list[str]:
    """The last cell is empty if all went as expected."""
    try:
        report = audit(check.target, device=device, effort="quick", jobs=1)
    except AuditError as error:
        return [check.title, "not audited", "0", "", " ".join(str(error).split()).replace("|", "\\|")]
    passed = sum(one.status == "pass" for one in report.checks)
    products = report.conventions.get("float32_products", "float32")
    return [check.title, report.verdict, str(passed), products, check.surprise(report)]


def main(argv: list[str] | None = None, audit: Callable[..., Report] = attnspec.audit) -> int:
    parser = argparse.ArgumentParser("python -m field.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="such as cuda, cuda:1 or mps")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "field-gpu.md", help="where to write")
    arguments = parser.parse_args(argv)
    if not arguments.page.parent.is_dir():
        parser.error(f"there is no folder {arguments.page.parent}")
    try:
        device = torch.ones(1, device=arguments.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        parser.error(f"there is no GPU at {arguments.device!r}, so nothing was run or written: {reason}")
    if device.type in ("cpu", "meta"):
        parser.error(f"{arguments.device!r} is no GPU, so nothing was run or written")
    is_cuda, rows = device.type == "cuda", []
    for check in (check for check in CHECKS if is_cuda or not check.cuda_only):
        rows.append(row(check, arguments.device, audit))
        print(f"{check.title}: {rows[-1][1]} {rows[-1][-1]}".strip(), flush=True)
    card = torch.cuda.get_device_name(device) if is_cuda else device.type
    introduction = INTRODUCTION.format(device=arguments.device, torch=torch.__version__, card=card)
    results = table(["subject", "verdict", "clauses passed", "float32 products", "unexpected"], rows)
    arguments.page.write_text(f"{introduction}\n\n{results}\n", encoding="utf-8")
    return int(any(cells[-1] for cells in rows))


if __name__ == "__main__":
    sys.exit(main())
