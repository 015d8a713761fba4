"""The rank clauses pass right losses, name the usual faults, and leave no process behind."""

import os
import signal
import subprocess
import sys

import pytest
from torch import distributed as dist

from attnspec.core.errors import AuditError
from attnspec.core.options import Options
from attnspec.impl.ring import ring_loss
from attnspec.kinds.siglip.ranks import faults
from attnspec.loading.discovery import discover
from attnspec.run.bind import bind
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from gallery.siglip import distributed as zoo


def judged(function, size, clauses=("siglip.rank_loss", "siglip.rank_gradients"), **options):
    settings = {"world_size": str(size)} if size is not None else {}
    with like_a_worker():
        loss = bind(
            function,
            Options(kind="siglip", settings=settings, dtypes=("float32",), effort="quick", **options),
        )
        found = {law.clause: check(law, loss) for law in discover() if law.clause in clauses}
    assert not dist.is_initialized()
    return loss, [found[clause] for clause in clauses]


def by_parameters(x, y, t, b, rank, world_size):
    return zoo.GatheredRanks(rank, world_size)(x, y, t, b)


def only_in_a_group(x, y, t, b):
    return ring_loss(x, zoo.Summed.apply(y) if dist.get_world_size() == 1 else y, t, b)


class HalvedVisitors(zoo.RingOfRanks):
    def visitors(self, y):
        return [rows / 2 for rows in super().visitors(y)]


def on_rank_one(mishap):
    def loss(x, y, t, b):
        if dist.is_initialized() and dist.get_rank() == 1:
            mishap()
        return ring_loss(x, y, t, b)

    return loss


@pytest.mark.parametrize("function", [ring_loss, by_parameters, only_in_a_group, zoo.RingOfRanks(2, 4)])
def test_a_right_loss_passes_however_it_learns_its_rank(function):
    clauses = ("siglip.tower_gradients", "siglip.rank_loss", "siglip.rank_gradients")
    assert [found.status for found in judged(function, 3, clauses)[1]] == ["pass"] * 3


@pytest.mark.parametrize(
    ("faulty", "size", "diagnosis"),
    [
        (zoo.LocalNegativesOnly, 2, faults.LOCAL),
        (zoo.OneHopTooMany, 2, faults.TWICE),
        (zoo.GatherWithoutGradient, 2, faults.DETACHED),
        (zoo.DividedByGlobalBatch, 2, faults.FACTOR),
        (zoo.MatchesInEveryBlock, 2, faults.LABELLED),
        (zoo.SameNeighbourEachHop, 3, faults.STUCK),
        (zoo.GradientGoesForwards, 3, faults.ASTRAY),
        (HalvedVisitors, 2, None),
    ],
)
def test_a_fault_is_named_only_if_it_fits(faulty, size, diagnosis):
    _, [found] = judged(faulty(), size, ["siglip.rank_gradients"])
    assert (found.status, found.diagnosis) == ("fail", diagnosis)


@pytest.mark.parametrize(
    ("mishap", "timeout", "status", "words"),
    [
        (signal.pause, 1, "fail", "did not return within 1 s"),
        (lambda: os._exit(7), 1e6, "fail", "rank 1 crashed (exit status 7)"),
        (lambda: 1 / 0, 1e6, "fail", "raises ZeroDivisionError: division by zero, on rank 1"),
    ],
)
def test_a_mishap_on_one_rank_is_reported_and_stops_them_all(mishap, timeout, status, words):
    loss, [found] = judged(on_rank_one(mishap), 2, ["siglip.rank_loss"], timeout=timeout)
    assert found.status == status
    assert words in found.detail
    with pytest.raises(ProcessLookupError):
        os.kill(loss.group.pids[0], 0)


def test_stuck_ranks_end_when_their_parent_is_killed():
    script = """
import os, signal, torch.distributed as dist
from attnspec.kinds.siglip.ranks.group import Group
def serve(rank, parent):
    if rank:
        os.kill(parent, signal.SIGKILL)
        signal.pause()
    dist.barrier()
Group(2, 1e6, serve).ask([os.getpid()] * 2)
"""
    # The ranks share the parent's output, which ends only when the last of them does.
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120, check=False)
    assert ended.returncode == -signal.SIGKILL


def test_without_the_setting_the_clauses_name_it():
    for found in judged(ring_loss, None)[1]:
        assert found.status == "unsupported"
        assert "--set world_size=N" in found.detail


@pytest.mark.parametrize("size", [0, -1, "two", 1000])
def test_a_silly_world_size_is_refused(size):
    with pytest.raises(AuditError, match="world_size must be"):
        judged(ring_loss, size)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("mode", ["bidir", "shift", "reduce", "gather"])
def test_open_clip_conforms(mode, size):
    loss = pytest.importorskip("open_clip.loss").SigLipLoss(world_size=4, dist_impl=mode)
    checks = judged(loss, size)[1]
    assert [found.status for found in checks] == ["pass", "pass"], [found.detail for found in checks]
