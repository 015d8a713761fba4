"""Laws whose verdict leaves torch before it is reached, restated so that the tracer can follow it."""

from attnspec.core.cases import Case
from attnspec.core.laws import Law
from attnspec.core.subject import Subject
from attnspec.mha.cases import MhaCase
from attnspec.mha.storage import indices_of
from attnspec.mha.subject import MultiHead


def replay(law: Law, subject: Subject, case: Case) -> None:
    if law.clause == "mha.projections" and isinstance(subject, MultiHead) and isinstance(case, MhaCase):
        rewrite_an_idle_matrix(subject, case)  # the law reports what binding found, and calls nothing
    law.body(subject, case)


def rewrite_an_idle_matrix(module: MultiHead, case: MhaCase) -> None:
    name, values, scene = module.idle[0], module.values.clone(), module.scene(case)
    values[indices_of(module.module)[name]] *= -2
    before, after = module(case, scene), module(case, scene, values)
    assert not before.equal(after), f"rewriting {name} does not change the output"
