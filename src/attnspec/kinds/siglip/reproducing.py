"""A loss's scripts. Those for training and for ranks repeat a recipe, since no recording can hold one."""

import inspect
import textwrap
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from attnspec.core.cases import Case
from attnspec.core.laws import Law
from attnspec.infer.attempt import attempt
from attnspec.kinds.siglip import prelude, training
from attnspec.kinds.siglip.cases import SCALARS, SiglipCase
from attnspec.kinds.siglip.ranks.faults import RanksDisagree
from attnspec.kinds.siglip.ranks.group import Group
from attnspec.kinds.siglip.ranks.loss import RankedLoss
from attnspec.kinds.siglip.ranks.seats import seated
from attnspec.repro.models import Models, place
from attnspec.repro.program import Program
from attnspec.repro.recorder import Recorder
from attnspec.repro.replays import Body
from attnspec.repro.reproducing import Reproducing

RECIPE = ("features", "noise", "steps", "rate", "fresh_pairs")


class LossReproducing(Reproducing):
    subject: RankedLoss
    settable = (float, int, type(None))  # its scalars and its chunk size too

    def bodies(self, law: Law, case: Case) -> Iterator[Body]:
        assert isinstance(case, SiglipCase)
        violation = attempt(partial(law.body, self.subject, case), case).violation
        if isinstance(violation, training.DoesNotLearn):
            yield Body(from_its_own_start(self, case))
        elif isinstance(violation, RanksDisagree):
            yield Body(across_ranks(self, case))
        else:
            yield from super().bodies(law, case)

    def weights(self, module: nn.Module) -> dict[str, Tensor]:
        slots = (slot for slot in self.subject.slots.values() if slot.owned and not slot.number)
        return {slot.name: getattr(*slot.holder(module)) for slot in slots}

    def hidden_keywords(self, callee: Any) -> dict[str, Any]:
        """Its rank and the world size."""
        seat = getattr(callee, "forward", callee)
        return seat.keywords if self.subject.world_size and isinstance(seat, partial) else {}


def from_its_own_start(kind: LossReproducing, case: SiglipCase) -> str:
    """Its own starting values keep it from learning, so the script trains from whatever they now are."""
    loss = kind.subject
    module = place("subject", Models(Program(), kind).origin(loss.function)[0])
    scalars = [place(module, loss.slots[name].name) for name in SCALARS if name in loss.learnable]
    with loss.chunked(None) as option:
        call = ", ".join(["x", "y", *(f"{name}={size}" for name, size in option.items())])
    recipe = {name: getattr(training, name.upper()) for name in RECIPE}
    recipe |= {"seed": case.generator("training").initial_seed(), "n": case.n, "width": case.width}
    recipe |= {"normalise": loss.conventions["normalisation"] == "caller"}
    return (
        f"\n{inspect.getsource(prelude.recall_after_training)}\n\n"
        f"{module}.to({loss.options.device!r}).eval()\n"
        f"def loss(x, y):\n    x, y = x.to({loss.options.device!r}), y.to({loss.options.device!r})\n"
        f"    return [t for t in tensors({module}({call})) if t.numel() == 1][{loss.position}]\n"
        f"recall = recall_after_training(loss, [{', '.join(scalars)}], **{recipe!r})\n"
        f"if not recall > {training.ALIGNED!r}:\n"
        '    sys.exit(f"FAIL: after training, recall@1 on fresh pairs is {recall:.3f}")'
    )


def across_ranks(kind: LossReproducing, case: SiglipCase) -> str:
    """Each rank records its own part, and the script forks as many."""
    loss = kind.subject
    size, batch, names = loss.world_size, loss.joined(case), loss.wrt(case) or ["loss"]

    def record(rank: int, shard: Any) -> str:
        loss.function = seated(loss.function, rank, size, loss.options.each("role"))
        recorder = Recorder(kind, case)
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
    return "\n\n\n".join([f"\n{inspect.getsource(prelude.on_ranks).rstrip()}", *parts, "\n".join(lines)])
