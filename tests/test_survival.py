"""Whatever the subject does, the real command ends with a report."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import run_cli

SUBJECT = """
import ctypes, os, random, signal, subprocess, sys, time
import torch
{on_import}

def attention(q, k, v):
    if {trigger}:
        {action}
    return (q.double() @ k.double().mT * {scale}).softmax(-1).matmul(v.double()).to(q.dtype)
"""
WIDE = "q.size(-1) == 59"  # met by one clause and by no probe


def write(folder, action="pass", trigger=WIDE, on_import="", scale="q.size(-1) ** -0.5"):
    file = folder / "subject.py"
    file.write_text(SUBJECT.format(action=action, trigger=trigger, on_import=on_import, scale=scale))
    return file


def audit(file, *options):
    report = file.with_suffix(".json")
    ran = run_cli("audit", f"{file}:attention", "--effort", "quick", "--jobs", 1, "--json", report, *options)
    assert "Traceback" not in ran.stderr
    return ran, json.loads(report.read_text())


def checks_of(report):
    return {check["clause"]: check for check in report["checks"]}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("ctypes.string_at(0)", "SIGSEGV"),
        ("sys.exit(3)", "sys.exit(3)"),
        ("os._exit(0)", "ended the process"),
        ("time.sleep(1000)", "did not return"),
    ],
)
def test_a_death_is_a_finding_with_its_input_and_the_other_checks_run(tmp_path, action, message):
    ran, report = audit(write(tmp_path, action), "--timeout", 5)
    checks = checks_of(report)
    assert ran.returncode == 1 and message in checks["attention.widths"]["detail"]
    assert checks["attention.widths"]["counterexample"]["case"]["width"] == 59
    assert checks["attention.output"]["status"] == checks["attention.tiles"]["status"] == "pass"


# As on a GPU, the kernel's launch returns, and then every wait for the device fails.
MOCK_DEVICE = """
lost = []
def synchronize(device=None):
    if lost:
        raise RuntimeError("CUDA error: an illegal memory access was encountered\\nmore advice")
from attnspec.core import device
device.in_use, torch.cuda.synchronize = lambda: [0], synchronize
torch.cuda.manual_seed_all = lambda seed: None
"""


def test_an_illegal_memory_access_is_a_finding_and_the_other_checks_get_a_new_process(tmp_path):
    ran, report = audit(write(tmp_path, "lost.append(1)", on_import=MOCK_DEVICE))
    checks = checks_of(report)
    assert ran.returncode == 1 and checks["attention.widths"]["detail"].endswith("access was encountered")
    assert checks["attention.widths"]["counterexample"]["case"]["width"] == 59
    assert checks["attention.long"]["status"] == checks["attention.stateless"]["status"] == "pass"


def test_a_crash_while_probing_is_a_finding_too(tmp_path):
    ran, report = audit(write(tmp_path, "ctypes.string_at(0)", "q.dtype == torch.bfloat16"))
    checks = checks_of(report)
    assert ran.returncode == 1 and checks["attention.output"]["counterexample"]["case"]["dtype"] == "bfloat16"
    assert checks["attention.row_sums"]["status"] == "pass"


@pytest.mark.parametrize("action", ["torch.empty(2**50)", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_exhausted_memory_is_a_reported_limit(tmp_path, action):
    ran, report = audit(write(tmp_path, action, "k.size(-2) == 8191"))
    assert ran.returncode == 0 and "memory" in checks_of(report)["attention.long"]["detail"]
    assert "memory" in ran.stdout


def test_prints_global_state_and_random_numbers_change_nothing(tmp_path):
    unruly = (
        "print('{}'); os.write(1, b'\\xff\\n'); torch.manual_seed(1); random.seed(1); torch.rand(3); "
        "torch.set_default_dtype(torch.float64); torch.set_num_threads(2)"
    )
    on_import = "torch.set_grad_enabled(False); torch.set_default_device('meta'); print('hello')"
    _, quiet = audit(write(tmp_path, scale="1.0"))
    ran, loud = audit(write(tmp_path, unruly, "True", on_import, scale="1.0"))
    assert loud == quiet and loud["verdict"] == "violates"
    assert "hello" not in ran.stdout + ran.stderr


def test_any_number_of_jobs_gives_the_same_report(tmp_path):
    file = write(tmp_path, "v = v * 1.5", "k.size(-2) > 16")
    (_, alone), (_, together) = audit(file), audit(file, "--jobs", 3)
    assert alone == together and alone["verdict"] == "violates"


def test_text_from_the_subject_cannot_drive_the_terminal(tmp_path):
    ran, _ = audit(write(tmp_path, "raise ValueError('\\x1b[2J[red]boo[/red]')", "q.dtype == torch.float16"))
    assert "\x1b" not in ran.stdout and "[red]boo[/red]" in ran.stdout


def alive(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return bool(status.strip()) and not status.startswith("Z")


def test_ctrl_c_leaves_a_partial_report_and_no_process(tmp_path):
    marker, report = tmp_path / "pids", tmp_path / "report.json"
    stall = (
        f"child = subprocess.Popen(['sleep', '1000']); "
        f"print(os.getpid(), child.pid, file=open({str(marker)!r}, 'w'), flush=True); time.sleep(1000)"
    )
    arguments = [
        "audit",
        f"{write(tmp_path, stall)}:attention",
        "--effort",
        "quick",
        "--jobs",
        "1",
        "--json",
        report,
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "attnspec", *arguments],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as command:
        while command.poll() is None and not (marker.exists() and marker.read_text()):
            time.sleep(0.1)
        os.kill(command.pid, signal.SIGINT)
        assert "PARTIAL" in command.communicate(timeout=60)[0] and command.returncode == 2
    written = json.loads(report.read_text())
    assert written["partial"] and written["verdict"] == "inconclusive"
    assert checks_of(written)["attention.output"]["status"] == "pass"
    assert checks_of(written)["attention.widths"]["detail"] == "interrupted"
    assert not any(map(alive, marker.read_text().split()))


def test_a_failed_audit_leaves_an_earlier_report_whole(tmp_path):
    report = tmp_path / "report.json"
    report.write_text("earlier")
    ran = run_cli("audit", f"{write(tmp_path, on_import='1 / 0')}:attention", "--json", report, "--jobs", 1)
    assert ran.returncode == 2 and "ZeroDivisionError" in ran.stderr
    assert report.read_text() == "earlier"
    assert {path.name for path in tmp_path.iterdir()} <= {"report.json", "subject.py", "__pycache__"}


def test_an_unknown_option_exits_2():
    ran = run_cli("audit", "torch:add", "--efort", "quick")
    assert ran.returncode == 2 and "--effort" in ran.stderr and "Traceback" not in ran.stderr


def test_a_target_in_a_package_with_spaces_in_its_path_imports_its_siblings(tmp_path: Path):
    package = tmp_path / "my kernels" / "ops"
    package.mkdir(parents=True)
    for name, text in {"__init__": "", "near": "POWER = -0.5", "random": "", "beside": "ONE = 1"}.items():
        (package / f"{name}.py").write_text(text)
    imports = "from .near import POWER\nfrom beside import ONE"
    ran, _ = audit(write(package, on_import=imports, scale="ONE * q.size(-1) ** POWER"), "--dtype", "float32")
    assert ran.returncode == 0
