"""`pytest --attnspec TARGET` in a user's own folder."""


def test_the_laws_run_on_the_target_and_fail_on_its_fault(pytester):
    pytester.makepyfile(mine="def attention(q, k, v):\n    return (q @ k.mT).softmax(-1) @ v")
    ran = pytester.runpytest_subprocess(
        "--attnspec", "mine.py:attention", "-k", "attention.output or key_order"
    )
    ran.assert_outcomes(passed=1, failed=1)
    ran.stdout.fnmatch_lines(["*attention.output*weighted mean*", "*keys=2*"])


def test_a_bad_target_is_a_usage_error(pytester):
    ran = pytester.runpytest_subprocess("--attnspec", "missing.py:f")
    ran.stderr.fnmatch_lines(["*There is no file missing.py*"])


def test_an_unrelated_run_does_not_import_torch(pytester):
    pytester.makepyfile("import sys\ndef test_it():\n    assert 'torch' not in sys.modules")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
