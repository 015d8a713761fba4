"""Audits transformers' architectures, each as a tiny model built from its default config."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import transformers

from attnspec import AuditError, audit
from attnspec.loading.targets import load

ARCHITECTURES = [
    *("gpt2", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text"),
    *("phi", "phi3", "gpt_neox", "gpt_neo", "gptj", "opt", "bloom", "falcon", "starcoder2", "olmo2"),
    *("cohere2", "granite", "deepseek_v3", "gpt_oss"),
]


def verdict_on(architecture, effort):
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(architecture).save_pretrained(folder)
        try:
            report = audit(load(f"hf:{folder}"), effort=effort)
        except AuditError as error:
            return f"{architecture}: not audited: {error}"
    lines = [f"{architecture}: {report.verdict}"]
    for check in report.checks:
        if check.status != "pass" and check.clause not in ("decoder.against", "contract.kept"):
            case = (check.counterexample or {}).get("case", "")
            lines.append(f"    {check.clause} {check.status}: {check.detail} {case}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES, metavar="MODEL_TYPE")
    parser.add_argument("--effort", default="standard", choices=["quick", "standard", "deep"])
    parser.add_argument("--jobs", type=int, default=2)
    asked = parser.parse_args()
    with ProcessPoolExecutor(asked.jobs, multiprocessing.get_context("spawn")) as pool:
        for verdict in pool.map(partial(verdict_on, effort=asked.effort), asked.architectures):
            print(verdict, flush=True)


if __name__ == "__main__":
    main()
