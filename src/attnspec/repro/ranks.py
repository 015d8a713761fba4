"""A loss across ranks: each rank records its own part, and the script forks as many."""

import textwrap
from collections.abc import Mapping
from typing import Any

from attnspec.kinds.siglip.cases import SCALARS
from attnspec.kinds.siglip.ranks.group import Group
from attnspec.kinds.siglip.ranks.seats import seated
from attnspec.repro.program import Program
from attnspec.repro.recorder import Recorder


def across_ranks(fresh: Any, given: Mapping[str, Any]) -> str:
    """The program for a failure of `assert_like_one_process`, called with `given`."""
    loss, case = given["loss"], given["case"]
    size, batch, names = loss.world_size, loss.joined(case), loss.wrt(case) or ["loss"]

    def record(rank: int, shard: Any) -> str:
        loss.function = seated(loss.function, rank, size)
        recorder = Recorder(loss, fresh, case, dry=False)
        with recorder.recording():
            result = loss(shard, loss.wrt(case))
            found = result.gradients(case.upstream) if case.grad else {"loss": result.loss}
        program = recorder.program
        ending = f"return {program.spell([found[name] for name in names])()}"
        lines = program.lines(ending, len(program.steps), every_call=True)
        return f"def rank_{rank}():\n" + textwrap.indent("\n".join(lines), "    ")

    group = Group(size, loss.options.timeout, record)
    try:
        shards = zip(batch.x.chunk(size), batch.y.chunk(size), strict=True)
        parts = group.ask([batch.but(x=x, y=y) for x, y in shards])
    finally:
        group.stop()
    ranks = ", ".join(f"rank_{rank}" for rank in range(size))
    lines, spell = [f"found = on_ranks([{ranks}], {loss.options.timeout!r})"], Program().spell
    for index, name in enumerate(names):  # combined as DistributedDataParallel does
        expected = loss.expect_on_ranks(case)[name]
        joined = "mean(0)" if name in ("loss", *SCALARS) else f"flatten(0, 1) / {size}"
        what = "the mean loss" if name == "loss" else f"d{name}"
        limits = ", ".join(spell(t.contiguous())() for t in (expected.value, expected.bound))
        lines.append(f"check({what!r}, found[{index}].{joined}, {limits})")
    return "\n\n\n".join([*parts, "\n".join(lines)])
