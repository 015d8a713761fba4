"""A module's scripts. One law calls nothing, so its finding is shown in another way."""

from collections.abc import Iterator
from functools import partial

from attnspec.core.cases import Case
from attnspec.core.laws import Law
from attnspec.kinds.mha.cases import MhaCase
from attnspec.kinds.mha.storage import indices_of
from attnspec.kinds.mha.subject import MultiHead
from attnspec.repro.replays import Body, judging
from attnspec.repro.reproducing import Reproducing


class ModuleReproducing(Reproducing):
    subject: MultiHead

    def bodies(self, law: Law, case: Case) -> Iterator[Body]:
        if law.clause == "mha.projections" and self.subject.idle and isinstance(case, MhaCase):
            yield from judging(self, partial(rewrite_an_idle_matrix, self.subject, case), case)
        yield from super().bodies(law, case)


def rewrite_an_idle_matrix(module: MultiHead, case: MhaCase) -> None:
    name, values, scene = module.idle[0], module.values.clone(), module.scene(case)
    values[indices_of(module.module)[name]] *= -2
    before, after = module(case, scene), module(case, scene, values)
    assert not before.equal(after), f"rewriting {name} does not change the output"
