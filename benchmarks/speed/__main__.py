"""Every figure is the wall time of a whole process, and every target a ratio within this one run."""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from functools import cache
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

from benchmarks.speed.subjects import SLIPS

ROOT = Path(__file__).resolve().parents[2]
SUBJECTS = "benchmarks.speed.subjects"
KINDS = {  # a small subject and a large one
    "attention": ("kernel()",),
    "mha": ("SelfAttention(32, 4)", "SelfAttention(512, 8)"),
    "decoder": ("LanguageModel(32, 2)", "LanguageModel(256, 6, 8000, 512)"),
    "siglip": ("siglip",),
}
CONTEXT = 131_072


def install(site):
    """Time a copy that lies as a wheel leaves it. Hypothesis would parse an editable one for constants."""
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    for package, folder in setup["package-dir"].items():
        shutil.copytree(ROOT / folder, site.joinpath(*package.split(".")))
    compileall.compile_dir(site, quiet=1, force=True)
    os.environ["PYTHONPATH"] = str(site)


def run(*arguments, status=0):
    started = time.perf_counter()
    ran = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    if ran.returncode != status:
        sys.exit(f"{arguments} exited {ran.returncode}, not {status}:\n{ran.stdout}{ran.stderr}")
    return time.perf_counter() - started, ran


def inside(*arguments):
    return json.loads(run("-m", "benchmarks.speed.inside", *arguments)[1].stdout)


@cache
def import_torch():
    return median(run("-c", "import torch")[0] for _ in range(3))


def command(subject, *options, status=0):
    return run("-m", "attnspec", "audit", f"{SUBJECTS}:{subject}", *options, status=status)[0]


def api(subject):
    return run("-c", f"import attnspec; from {SUBJECTS} import *; attnspec.assert_conforms({subject})")[0]


def under_pytest(subject):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "test_it.py")).write_text(
            f"import attnspec\ntest_it = attnspec.suite('{SUBJECTS}:{subject}')"
        )
        return run("-m", "pytest", "-p", "no:cacheprovider", "-n", "auto", file)[0]


@cache
def right_kernel():
    return median(command("kernel()") for _ in range(3))


def kernel():
    baseline = import_torch() + inside("flash_attention_rule")
    yield "right kernel / flash-attention's rule", right_kernel(), baseline, "≤", 0.4


def faulty():
    seconds = median(command(f"kernel({slip!r})", status=1) for slip in SLIPS)
    yield "median faulty kernel / right kernel", seconds, right_kernel(), "≤", 1.5


def modules():
    for kind in ("mha", "decoder", "siglip"):
        yield f"{kind} / import torch", command(KINDS[kind][0]), import_torch(), "≤", 6


def quick():
    yield "quick / import torch", command("kernel()", "--effort", "quick"), import_torch(), "≤", 2


def cases():
    yield "small cases a second / drawn by elements", *inside("cases_per_second"), "≥", 4


def usage():
    commands = {("--help",): 0, ("explain",): 0, ("audit", "nowhere.py:f"): 2, ("audit", "--efort"): 2}
    logs = [run("-X", "importtime", "-m", "attnspec", *a, status=s)[1].stderr for a, s in commands.items()]
    yield "usage commands that import torch / all", sum(" torch\n" in log for log in logs), len(logs), "≤", 0


def specification():
    seconds, _ = run("-m", "pytest", "-n", "auto", "properties", "golden")
    yield "pytest properties golden / import torch", seconds, import_torch(), "≤", 20


def deep():
    one, two = (command("kernel()", "--effort", "deep", "--jobs", jobs) for jobs in (1, 2))
    yield "deep with 1 job / with 2", one, two, "≥", 1.7


def jax():
    seconds, _ = run("-m", "attnspec", "audit", "jax.nn:dot_product_attention")
    yield "JAX's attention / a minute", seconds, 60, "≤", 1


def long():
    (_, short, few), (forward, seconds, added) = (inside("long_context", n) for n in (CONTEXT // 10, CONTEXT))
    yield f"check of {CONTEXT:,} tokens / their forward pass", seconds, forward, "≤", 0.5
    yield "GB that the check added / 2", added / 1e9, 2, "≤", 1
    yield "its seconds / those at a tenth of the length", seconds, short, "", ""
    yield "its GB / those at a tenth of the length", added / 1e9, few / 1e9, "", ""


TARGETS = {
    f.__name__: f for f in (kernel, faulty, modules, quick, cases, usage, specification, deep, jax, long)
}


def targets(names):
    table = Table("target", "measured", "ratio", "wanted", "met")
    for what, ours, other, relation, wanted in (row for name in names for row in TARGETS[name]()):
        ratio = ours / other
        met = (
            ""
            if not relation
            else "yes"
            if (ratio <= wanted if relation == "≤" else ratio >= wanted)
            else "NO"
        )
        table.add_row(what, f"{ours:.3g} / {other:.3g}", f"{ratio:.2f}", f"{relation} {wanted}", met)
    return table


def doors():
    table = Table("seconds", "command", "API", "pytest -n auto")
    for subject in (subject for subjects in KINDS.values() for subject in subjects):
        table.add_row(subject, *(f"{door(subject):.1f}" for door in (command, api, under_pytest)))
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*TARGETS, "doors"], default=[*TARGETS, "doors"])
    chosen = parser.parse_args().only
    console = Console(width=120)
    with tempfile.TemporaryDirectory() as folder:
        install(Path(folder, "site-packages"))
        if names := [name for name in chosen if name != "doors"]:
            console.print(targets(names))
        if "doors" in chosen:
            console.print(doors())


main()
