"""Whatever the subject does, the real command ends with a report."""

import itertools
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import attnspec
from support import run_cli

pytestmark = pytest.mark.slow

SUBJECT = """
import ctypes, os, random, signal, subprocess, sys, tempfile, time
import torch
{on_import}

def attention(q, k, v):
    if {trigger}:
        {action}
    return (q.double() @ k.double().mT * {scale}).softmax(-1).matmul(v.double()).to(q.dtype)
"""
WIDE = "q.size(-1) == 59"  # met by one clause and by no probe
ONE_DTYPE = ("--dtype", "float32")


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
        ("ctypes.string_at(0) if os.fork() else time.sleep(1000)", "SIGSEGV"),
        ("sys.exit(3)", "sys.exit(3)"),
        ("os._exit(0)", "ended the process"),
        ("time.sleep(1000)", "did not return"),
    ],
)
def test_a_death_is_a_finding_with_its_input_and_the_other_checks_run(tmp_path, action, message):
    ran, report = audit(write(tmp_path, action), "--timeout", 5, *ONE_DTYPE)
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
    ran, report = audit(write(tmp_path, "lost.append(1)", on_import=MOCK_DEVICE), *ONE_DTYPE)
    checks = checks_of(report)
    assert ran.returncode == 1 and checks["attention.widths"]["detail"].endswith("access was encountered")
    assert checks["attention.widths"]["counterexample"]["case"]["width"] == 59
    assert checks["attention.long"]["status"] == checks["attention.stateless"]["status"] == "pass"


def test_a_crash_while_probing_is_a_finding_of_its_own_with_a_reproducer(tmp_path):
    file = write(tmp_path, "ctypes.string_at(0)", "q.dtype == torch.bfloat16")
    ran, report = audit(file, "--dtype", "float32,bfloat16", "--repro", tmp_path)
    checks = checks_of(report)
    assert ran.returncode == 1 and checks["contract.offers"]["counterexample"]["case"]["dtype"] == "bfloat16"
    assert checks["attention.output"]["status"] == checks["attention.row_sums"]["status"] == "pass"
    assert "torch.bfloat16" in (tmp_path / "repro_contract_offers.py").read_text()


def test_a_crash_in_a_rank_that_it_does_not_take_is_a_refusal(tmp_path):
    ran, report = audit(write(tmp_path, "ctypes.string_at(0)", "q.ndim == 4"), *ONE_DTYPE)
    assert ran.returncode == 0 and report["conventions"]["layout"] == "BLD"


def test_a_subject_that_never_binds_is_reported_as_crashing(tmp_path):
    ran, report = audit(write(tmp_path, "ctypes.string_at(0)", "True"), "--set", "layout=BHLD", *ONE_DTYPE)
    assert ran.returncode == 1 and list(checks_of(report)) == ["contract.offers"] and "SIGSEGV" in ran.stdout


STUCK = """
import os, pathlib, time
from attnspec.impl.decoder import Decoder

def stuck():
    pathlib.Path(__file__).with_name("pid").write_text(str(os.getpid()))
    time.sleep(1000)

class Stuck:
    def __init__(self):
        stuck()
"""


@pytest.mark.parametrize(
    ("last_line", "name", "against"),
    [("f = stuck()", "f", None), ("", "Stuck", None), ("", "Decoder", "Stuck")],
)
def test_loading_gets_the_timeout_and_two_minutes(tmp_path, monkeypatch, last_line, name, against):
    file, marker, later = tmp_path / "stuck.py", tmp_path / "pid", itertools.count(0, 50)
    file.write_text(STUCK + last_line)
    # The clock stands still until the subject is stuck, and then runs fast.
    monkeypatch.setattr("attnspec.run.remote.monotonic", lambda: next(later) if marker.exists() else 0)
    with pytest.raises(attnspec.AuditError, match="did not finish within 127 s"):
        attnspec.audit(
            f"{file}:{name}", against=against and f"{file}:{against}", timeout=7, jobs=1, effort="quick"
        )
    assert next(later) > 127 + 50 and not alive(marker.read_text())


@pytest.mark.parametrize("action", ["torch.empty(2**50)", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_exhausted_memory_is_a_reported_limit(tmp_path, action):
    ran, report = audit(write(tmp_path, action, "k.size(-2) == 8191"), *ONE_DTYPE)
    assert ran.returncode == 0 and "memory" in checks_of(report)["attention.long"]["detail"]
    assert "memory" in ran.stdout


def test_prints_global_state_and_random_numbers_change_nothing(tmp_path):
    unruly = (
        "print('{}'); os.write(1, b'\\xff\\n'); torch.manual_seed(1); random.seed(1); torch.rand(3); "
        "torch.set_default_dtype(torch.float64); torch.set_num_threads(2)"
    )
    on_import = "torch.set_grad_enabled(False); torch.set_default_device('meta'); print('hello')"
    _, quiet = audit(write(tmp_path, scale="1.0"), *ONE_DTYPE)
    ran, loud = audit(write(tmp_path, unruly, "True", on_import, scale="1.0"), *ONE_DTYPE)
    assert loud == quiet and loud["verdict"] == "violates"
    assert "hello" not in ran.stdout + ran.stderr


def test_any_number_of_jobs_gives_the_same_report(tmp_path):
    file = write(tmp_path, "v = v * 1.5", "k.size(-2) > 16")
    (_, alone), (_, together) = audit(file, *ONE_DTYPE), audit(file, "--jobs", 3, *ONE_DTYPE)
    assert alone == together and alone["verdict"] == "violates"


def test_text_from_the_subject_cannot_drive_the_terminal(tmp_path):
    ran, _ = audit(
        write(tmp_path, "raise ValueError('\\x1b[2J[red]boo[/red]')", "q.dtype == torch.float16"),
        "--dtype",
        "float32,float16",
    )
    assert "\x1b" not in ran.stdout and "[red]boo[/red]" in ran.stdout


def alive(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return bool(status.strip()) and not status.startswith("Z")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture
def stalled(tmp_path):
    """Starts the command, and waits until the subject hangs with a child process and a temporary folder."""
    marker, temporary = tmp_path / "pids", tmp_path / "temporary"
    temporary.mkdir()
    stall = (
        f"child = subprocess.Popen(['sleep', '1000']); tempfile.mkdtemp(); "
        f"print(os.getpid(), child.pid, file=open({str(marker)!r}, 'w'), flush=True); time.sleep(1000)"
    )
    command = [sys.executable, "-m", "attnspec", "audit", f"{write(tmp_path, stall)}:attention", *ONE_DTYPE]
    command += ["--effort=quick", "--jobs=1", f"--json={tmp_path / 'report.json'}"]
    variables = os.environ | {"TMPDIR": str(temporary), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "kernels")}

    def heed_signals():  # a background shell ignores some
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    def start(**streams):
        process = subprocess.Popen(command, text=True, env=variables, preexec_fn=heed_signals, **streams)
        wait_until(lambda: process.poll() is not None or (marker.exists() and marker.read_text()))
        return process

    yield start
    wait_until(lambda: not any(map(alive, marker.read_text().split())) and not any(temporary.iterdir()))


def assert_partial(path):
    written = json.loads(path.read_text())
    assert written["partial"] and written["verdict"] == "inconclusive"
    assert checks_of(written)["attention.output"]["status"] == "pass"
    assert checks_of(written)["attention.widths"]["detail"] == "interrupted"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_partial_report_and_nothing_else(tmp_path, stalled, ending):
    with stalled(stdout=subprocess.PIPE) as command:
        command.send_signal(ending)
        assert "PARTIAL" in command.communicate(timeout=60)[0] and command.returncode == 2
    assert_partial(tmp_path / "report.json")


def test_so_does_a_hangup_that_comes_twice_and_takes_the_terminal(tmp_path, stalled):
    ours, theirs = pty.openpty()
    draining = subprocess.Popen(["cat"], stdin=ours, stdout=subprocess.DEVNULL)
    with stalled(stdout=theirs, stderr=theirs) as command:
        draining.kill()
        draining.wait()
        os.close(ours)
        os.close(theirs)
        command.send_signal(signal.SIGHUP)
        command.send_signal(signal.SIGHUP)
    assert_partial(tmp_path / "report.json")


def test_a_killed_command_leaves_no_worker_and_no_earlier_report(tmp_path, stalled):
    report = tmp_path / "report.json"
    earlier = attnspec.Report(kind="attention", target="f", seed=0, effort="quick", strict=False, checks=[])
    report.write_text(earlier.to_json())
    with stalled() as command:
        command.kill()
    assert not report.exists()


def test_a_failed_load_leaves_no_file(tmp_path):
    report = tmp_path / "report.json"
    earlier = attnspec.Report(kind="attention", target="f", seed=0, effort="quick", strict=False, checks=[])
    report.write_text(earlier.to_json())
    ran = run_cli(
        "audit",
        f"{write(tmp_path, on_import='torch.manual_seed(1 / 0)')}:attention",
        "--json",
        report,
        "--jobs",
        1,
    )
    assert ran.returncode == 2 and "ZeroDivisionError" in ran.stderr
    assert {path.name for path in tmp_path.iterdir()} <= {"subject.py", "__pycache__"}


def test_a_target_in_a_package_with_spaces_in_its_path_imports_its_siblings(tmp_path: Path):
    package = tmp_path / "my kernels" / "ops"
    package.mkdir(parents=True)
    for name, text in {"__init__": "", "near": "POWER = -0.5", "random": "", "beside": "ONE = 1"}.items():
        (package / f"{name}.py").write_text(text)
    imports = "from .near import POWER\nfrom beside import ONE"
    ran, _ = audit(write(package, on_import=imports, scale="ONE * q.size(-1) ** POWER"), "--dtype", "float32")
    assert ran.returncode == 0
