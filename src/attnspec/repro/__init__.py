"""Turns each leading finding into a script that needs only torch and the subject."""

from dataclasses import replace

from attnspec.core.laws import Law
from attnspec.core.subject import Subject
from attnspec.report.model import Check


def with_reproducers(checks: list[Check], laws: list[Law], subject: Subject) -> list[Check]:
    """The checks in the same order. A leading finding gets a script, or the reason why it has none."""
    if (target := subject.options.reproduce) is None:
        return checks
    from attnspec.repro.build import reproducer  # most audits ask for none, and need not import all this
    from attnspec.repro.program import Unwritable

    def completed(check: Check) -> Check:
        if check.status not in ("fail", "hazard") or check.same_cause_as or not check.counterexample:
            return check
        try:
            return replace(check, reproducer=reproducer(check, laws, subject, target))
        except (Unwritable, Exception) as error:  # the finding matters more than its script
            reason = str(error) if isinstance(error, Unwritable) else f"recording raised {error!r}"
            return replace(check, counterexample=check.counterexample | {"no_reproducer": reason})

    return [completed(check) for check in checks]
