"""NumPy and JAX functions are found with no option given, and held to the same laws."""

import sys

import numpy as np
import pytest
import torch

import attnspec
from attnspec.core.errors import Rejected
from attnspec.core.options import Options
from attnspec.core.reasons import Source
from attnspec.core.trial import subject_code
from attnspec.run.bind import bind
from attnspec.run.inline import like_a_worker
from gallery.reproduce import ending, mended, script_for
from support import bound

FIVE_LINES = """
import numpy as np

def attention(q, k, v):
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v
"""


def defined(source):
    exec(source, scope := {})
    return scope["attention"]


@pytest.mark.slow
def test_five_lines_of_numpy_conform_and_every_conversion_is_told():
    report = attnspec.assert_conforms(defined(FIVE_LINES), effort="quick")
    assert report.conventions["framework"] == "numpy"
    assert report["attention.strides"].status == "pass"
    assert report["attention.gradients"].status == "unsupported"
    promotes = (np.ones(1, np.float32) / np.sqrt(2)).dtype == np.float64  # as NumPy does from version 2
    assert any("float32 inputs it returns float64" in note for note in report.notes) == promotes


def test_numpy_code_that_half_works_on_tensors_gets_arrays():
    source = FIVE_LINES.replace("scores.max(-1, keepdims=True)", "0")
    with like_a_worker():
        assert bind(defined(source), Options()).conventions["framework"] == "numpy"


@pytest.mark.slow
def test_a_write_into_a_numpy_input_is_seen():
    source = FIVE_LINES.replace("    scores =", "    q *= 2; k = k / 2\n    scores =")
    assert attnspec.audit(defined(source), effort="quick")["attention.inputs_unchanged"].status == "fail"


@pytest.mark.slow
def test_a_numpy_fault_gets_a_reproducer(tmp_path):
    (file := tmp_path / "five_lines.py").write_text(FIVE_LINES.replace("np.sqrt(q.shape[-1])", "q.shape[-1]"))
    target = f"{file}:attention"
    script = script_for(target, "attention.output", dtypes=("float32",))
    assert "FAIL" in str(ending(script))
    assert mended(script, file, FIVE_LINES) is None
    del sys.modules[file.stem]


def siglip_in(xp, divisor=lambda n: n):
    def loss(x, y, t, b):
        x, y = x.astype(xp.promote_types(x.dtype, "float32")), y.astype(xp.promote_types(y.dtype, "float32"))
        labels = 2 * xp.eye(len(x), dtype=x.dtype) - 1
        return xp.logaddexp(0, -labels * (x @ y.T * t + b)).sum() / divisor(len(x))

    return loss


@pytest.mark.slow
def test_a_numpy_siglip_loss_conforms_and_its_wrong_divisor_is_named():
    assert attnspec.assert_conforms(siglip_in(np), effort="quick").conventions["framework"] == "numpy"
    wrong = attnspec.audit(siglip_in(np, lambda n: n * n), effort="quick")
    assert "n²" in wrong["siglip.loss"].diagnosis


@pytest.mark.slow
def test_a_jitted_jax_siglip_loss_conforms_with_its_gradients():
    jax = pytest.importorskip("jax")
    report = attnspec.assert_conforms(jax.jit(siglip_in(jax.numpy)), effort="quick")
    assert report.conventions["framework"] == "jax" and report["siglip.tower_gradients"].status == "pass"


@pytest.mark.slow
def test_a_fault_in_the_backward_pass_of_jax_attention_is_found():
    jax = pytest.importorskip("jax")

    @jax.jit
    def attention(q, k, v):
        scores = q @ jax.lax.stop_gradient(k).swapaxes(-1, -2) * q.shape[-1] ** -0.5
        return jax.nn.softmax(scores) @ v

    report = attnspec.audit(attention, effort="quick", dtypes="float32")
    assert report["attention.output"].status == "pass"
    assert "No gradient flows into k" in report["attention.gradients"].diagnosis
    assert report["attention.strides"].status == "unsupported"  # a copy would pass for nothing


@pytest.mark.slow
def test_what_jax_refuses_with_no_line_of_the_subjects_is_a_limit():
    jax = pytest.importorskip("jax")

    @jax.jit
    def attention(q, k, v):
        output = jax.nn.softmax(q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5) @ v
        return jax.lax.while_loop(lambda x: x.max() > 1e30, lambda x: x / 2, output)  # has no reverse mode

    assert bound(attention, dtypes=("float32",)).limit_on("backward").because.source is Source.REFUSAL


def test_a_compiled_function_that_raises_under_a_bridge_is_not_taken_for_the_bridge():
    subject = bound(defined(FIVE_LINES), dtypes=("float32",))
    with pytest.raises(Rejected, match="raises TypeError"), subject_code():
        subject.bridge.call(np.sqrt, torch.ones(1), no_such_option=True)
