"""What scripts need to know of a kind. A kind names a subclass, or gets its laws' calls as they were made."""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from attnspec.core.cases import Case
from attnspec.core.laws import Law
from attnspec.core.subject import Subject
from attnspec.inside.weights import weights_of
from attnspec.repro.program import Unwritable
from attnspec.repro.replays import Body, judging


class Reproducing:
    settable: ClassVar[tuple[type, ...]] = (float,)  # attributes that the audit may set, as dropout rates

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.fresh: Any = None  # the target as a script finds it after loading

    def bodies(self, law: Law, case: Case) -> Iterator[Body]:
        """Programs that may show how the law fails on the case, the best first."""
        return judging(self, partial(law.body, self.subject, case), case)

    def pretrained(self, name: str) -> tuple[str, Any]:
        """The lines that build an `hf:` target, and what they build."""
        raise Unwritable(f"a script cannot build an hf: target of kind {self.subject.kind}")

    def preparation(self) -> str:
        """The lines between loading the subject and calling it."""
        return ""

    def weights(self, module: nn.Module) -> dict[str, Tensor]:
        """The tensors that the audit wrote into this copy, which a script must hold."""
        return dict(weights_of(module))

    def only_sizes_a_bound(self, module: nn.Module) -> bool:
        """A script states such a copy's results as numbers, and does not call it."""
        return False

    def hidden_keywords(self, callee: Any) -> dict[str, Any]:
        """Arguments that the audit bound to its copy, which a script passes in the call."""
        return {}
