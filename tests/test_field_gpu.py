"""The command that runs the GPU checks, where there is no GPU and on an imitated one."""

import importlib
from pathlib import Path

import pytest

import attnspec
from attnspec.loading.targets import load
from gallery.imitated_device import imitated


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])  # `field` is not installed
    return importlib.import_module("field.gpu")


def audit_here(target, **options):
    """A worker would not see the imitation."""
    return attnspec.audit(load(target), **options)


@pytest.mark.parametrize("device", ["cuda:99", "cpu"])
def test_without_a_gpu_it_says_so_and_writes_nothing(gpu, device, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        gpu.main(["--device", device, "--page", str(tmp_path / "page.md")])
    assert "no GPU" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_checks_that_need_no_fused_kernel_hold_on_an_imitation(gpu, monkeypatch):
    monkeypatch.setattr("field.gpu_subjects.in_tf32", lambda subject: subject)  # the imitation has its own
    for check in (check for check in gpu.CHECKS if "backend" not in check.target):
        with imitated(matmul_tf32="in_tf32" in check.target, cudnn_tf32=True):
            assert gpu.row(check, "cuda:1", audit_here)[-1] == "", check.title


@pytest.mark.slow
def test_the_page_and_the_exit_status_tell_a_surprise(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "CHECKS", [gpu.GpuCheck("no scale", f"{gpu.SUBJECTS}:Heads(scaled=False)")])
    with imitated():
        assert gpu.main(["--page", str(page := tmp_path / "page.md")], audit_here) == 1
    assert "| no scale | violates |" in page.read_text() and "should be conforms; fails" in page.read_text()
