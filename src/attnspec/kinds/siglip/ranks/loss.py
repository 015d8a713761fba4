"""A loss that may be spread over ranks: alone for most clauses, on `world_size` ranks for the rest."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from attnspec.core.cases import Features, Space
from attnspec.core.compare import Bounded
from attnspec.core.errors import AuditError, Rejected, assume
from attnspec.core.options import Options
from attnspec.core.reasons import absent
from attnspec.core.trial import subject_code
from attnspec.kinds.siglip.cases import SCALARS, Batch, SiglipCase, siglip_cases
from attnspec.kinds.siglip.ranks.group import Deadlock, Group, alone
from attnspec.kinds.siglip.ranks.seats import seated
from attnspec.kinds.siglip.subject import Loss, Result

MOST_RANKS = 16


@dataclass(frozen=True, kw_only=True)
class RankCase(SiglipCase):
    """Here `n` counts the pairs of one rank."""

    def features(self) -> Features:
        return {"ranks": (), **super().features()}


def rank_cases(**choices: Any) -> Space:
    return replace(siglip_cases(n=[1, 2, 3, 8, 17], **choices), case=RankCase)


@dataclass(frozen=True)
class Repeated(Result):
    """A result whose process group is gone, so its gradients come from a second call."""

    differentiate: Callable[[float], dict[str, Tensor]]

    def gradients(self, upstream: float = 1.0) -> dict[str, Tensor]:
        return self.differentiate(upstream)


class RankedLoss(Loss):
    declarable = (*Loss.declarable, "world_size")
    features = (*Loss.features, "ranks")  # type: ignore[assignment]

    def __init__(self, function: Any, options: Options) -> None:
        super().__init__(function, options)
        self.group: Group | None = None
        self.hung: dict[object, SiglipCase] = {}
        self.world_size = self.declared_size("world_size") or 0
        if not self.world_size:
            self.limits.refuse("ranks", because=absent("ask for them with --set world_size=N"))
        elif self.world_size > MOST_RANKS:
            raise AuditError(f"world_size must be at most {MOST_RANKS}: each rank is a process. Try 3.")
        elif torch.device(options.device).type != "cpu":
            raise AuditError("world_size runs gloo ranks on the CPU. Leave out --device.")
        elif not (hasattr(os, "fork") and dist.is_available() and dist.is_gloo_available()):
            raise AuditError("world_size needs fork and a torch built with gloo. Use Linux.")
        elif dist.is_initialized():
            raise AuditError("world_size starts its own ranks. Audit before init_process_group is called.")

    def __call__(self, batch: Batch, wrt: Collection[str] = (), chunk: int | None = None) -> Result:
        """Call the loss in this process, inside a group of one if it works in no other way."""
        call = partial(super().__call__, batch, wrt, chunk)
        if not dist.is_available() or dist.is_initialized():
            return call()
        if not self.needs_group:
            try:
                result, self.needs_group = call(), False
                return result
            except Rejected:
                if self.needs_group is False:
                    raise

        def in_a_group(work: Callable[[], Any]) -> Any:
            with alone(self.options.timeout):
                return work()

        result, self.needs_group = in_a_group(call), True
        return Repeated(result.returned, result.position, lambda up: in_a_group(lambda: call().gradients(up)))

    def joined(self, case: SiglipCase) -> Batch:
        return self.batch(case.but(n=case.n * self.world_size))

    def expect_on_ranks(self, case: SiglipCase) -> dict[str, Bounded]:
        """One process's answers on the joined batch, with room to round the sum of the ranks' blocks."""
        expected = self.expect(self.joined(case), backward=bool(case.grad))
        wanted = {"loss": expected.loss} | (expected.gradients(case.upstream) if case.grad else {})
        room = 1 + (self.world_size - 1) / 4
        return {name: Bounded(one.value, room * one.bound) for name, one in wanted.items()}

    def on_ranks(self, case: SiglipCase) -> dict[str, Tensor]:
        """The loss and the gradients that the case asks for, as DistributedDataParallel combines them."""
        run = (case.grad, self.options.seed, self.options.effort)
        assume(self.hung.get(run, case) == case)  # shrinking a hang would wait for it at every step
        batch = self.joined(case)
        with subject_code({**vars(batch), "world_size": self.world_size}):
            pass  # only recorded: the subject runs elsewhere
        if self.group is None or not self.group.stop.alive:
            self.group = Group(self.world_size, self.options.timeout, self.serve)
        shards = zip(batch.x.chunk(self.world_size), batch.y.chunk(self.world_size), strict=True)
        try:
            answers = self.group.ask([(case, batch.but(x=x, y=y)) for x, y in shards])
        except Deadlock:
            self.hung[run] = case
            raise
        parts = {name: torch.stack([answer[name].double() for answer in answers]) for name in answers[0]}
        return {
            name: part.mean(0) if name in ("loss", *SCALARS) else part.flatten(0, 1) / self.world_size
            for name, part in parts.items()
        }

    def serve(self, rank: int, request: tuple[SiglipCase, Batch]) -> dict[str, Tensor]:
        """Runs on a rank, where `self` is that rank's copy."""
        case, shard = request
        torch.default_generator.manual_seed(case.seed)
        self.function = seated(self.function, rank, self.world_size, self.options.each("role"))
        result = self(shard, self.wrt(case))
        return {"loss": result.loss} | (result.gradients(case.upstream) if case.grad else {})
