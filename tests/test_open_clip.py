"""open_clip's loss binds with no adapter and conforms, dense or chunked."""

from functools import partial

import pytest

import attnspec

SigLipLoss = pytest.importorskip("open_clip.loss").SigLipLoss


@pytest.mark.parametrize("loss", [SigLipLoss(), partial(SigLipLoss().forward, output_dict=True)])
def test_the_loss_conforms(loss):
    report = attnspec.assert_conforms(loss)
    assert (report.conventions["temperature"], report.conventions["normalisation"]) == ("linear", "caller")


def test_the_chunk_option_is_exercised():
    if not hasattr(SigLipLoss(), "chunk_size"):
        pytest.skip("this release of open_clip has no chunks")
    report = attnspec.assert_conforms(SigLipLoss(chunk_size=100))
    assert {check.clause: check.status for check in report.checks}["siglip.chunk_size"] == "pass"
