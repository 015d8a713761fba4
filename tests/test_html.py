"""The web page, as a browser reads it."""

import html
import math
import os
import re
import shutil
import subprocess

import pytest

from attnspec.report.html import heat_maps, to_html
from attnspec.report.model import Check, Report

HOSTILE = "</title></dd><script>document.title='ran'</script><img src=x onerror=alert(1)>{{ 7 * 7 }}"
ATTENTION = {"sample": 0, "head": 1, "expected": [[0.25, 0.75]], "recovered": [[0.125, math.nan]]}
FAILURE = Check(
    clause="attention.output",
    status="fail",
    detail=HOSTILE,
    diagnosis="bell\a and half a pair \ud800",
    counterexample={"case": {"keys": 2}, "attention": ATTENTION},
)
REPORT = Report(
    kind="attention",
    target=HOSTILE,
    seed=0,
    effort="quick",
    strict=False,
    conventions={"layout": "BHLD"},
    limits={"float16": HOSTILE},
    notes=[HOSTILE],
    checks=[FAILURE, Check(clause="attention.causality", status="unsupported", detail=HOSTILE)],
)


def test_the_page_has_the_findings_and_the_coverage_and_loads_nothing():
    page = to_html(REPORT)
    for text in ("VIOLATES", "keys=2", "BHLD", "Not checked", "attention.causality", r"bell\x07", r"\ud800"):
        assert text in page
    assert not re.search(r"<(script|img|link|a)\b|url\(|@import", page)


def test_the_weights_share_a_scale_and_their_difference_has_its_own():
    expected, recovered, errors = heat_maps(ATTENTION)
    assert (expected.darkest, recovered.darkest, errors.darkest) == (0.75, 0.75, 0.125)
    assert [errors.tone(value) for value in errors.rows[0]] == ["below", "broken"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_text_from_the_subject_stays_text_in_a_browser(tmp_path):
    (page := tmp_path / "report.html").write_text(to_html(REPORT), encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, check=True).stdout
    # The title, the heading, the finding, the limit, the unchecked clause and the note.
    assert dom.count(html.escape(HOSTILE, quote=False)) == 6
    assert "<script" not in dom and "<img" not in dom
    assert dom.count('title="query 0, key') == 6
