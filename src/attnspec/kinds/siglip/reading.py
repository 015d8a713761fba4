"""Finds where a loss's two scalars go and what they mean, or else says what the loss seems to be."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import product, starmap

from attnspec.core.errors import AuditError
from attnspec.core.options import DTYPES
from attnspec.core.reasons import by_declaration, by_fit
from attnspec.infer.attempt import attempt, refusal, takes_no_call
from attnspec.infer.declarations import fields_of
from attnspec.infer.signatures import REQUIRED
from attnspec.inside.modules import evaluating_copy
from attnspec.kinds.siglip.cases import SCALARS, SIZES, SiglipCase
from attnspec.kinds.siglip.family import other_family
from attnspec.kinds.siglip.signature import (
    SCALAR_NAMES,
    Placement,
    Slot,
    after_towers,
    least_placement,
    placements,
)
from attnspec.kinds.siglip.subject import Loss

ANCHOR = SiglipCase(n=8, width=16, rows="matched", t=3.0, bias=-1.0)
# A small and a large step of each scalar. Those of the bias go from -b to b, so its sign does not matter.
STEPS = {"temperature": ("t", [(0.25, 1.0), (2.0, 6.0)]), "bias": ("bias", [(-0.5, 0.5), (-8.0, 8.0)])}
LEAST_SHARE = 0.1  # of the right effect: above noise, and below the 1/8 that a wrong divisor leaves
SAME_SHARE = 0.1  # the shares of a mere weight on the loss differ by a quarter between the steps


@dataclass(frozen=True)
class Reading:
    slots: Placement
    temperature: str
    normalisation: str
    position: int


class Reader:
    def __init__(self, loss: Loss, *, is_held_to_siglip: bool) -> None:
        self.loss, self.original, self.is_held_to_siglip = loss, loss.function, is_held_to_siglip

    def read(self, known: dict[str, Slot]) -> SiglipCase:
        """Settle the scalars' roles and the conventions, and return a case that the loss takes."""
        loss = self.loss
        least = least_placement(self.original, known)
        self.require_no_further_input(least)
        anchor, taken = self.find_anchor(placements(loss, self.original, known), least)
        whole = [slots for slots in taken if len(slots) == len(SCALARS)]
        positions = range(self.scalars_returned(taken[0], anchor))
        if whole:
            conventions = map(loss.conventions.candidates, ("temperature", "normalisation"))
            readings = starmap(Reading, product(whole, *conventions, positions))
            self.adopt(min(readings, key=lambda one: self.misfits(one, anchor)))
        is_right = bool(whole) and not misfit(loss, anchor)
        missing = [role for role in SCALARS if not (whole and (is_right or self.plays(role, known, anchor)))]
        if missing:
            self.suppose(least)
            raise self.not_placed([role for role in missing if role not in least] or missing, anchor)
        if not (is_right or self.is_held_to_siglip) and (family := other_family(loss, anchor)):
            raise AuditError(
                f"The target seems to be {family}. Of losses, only SigLIP's is specified. "
                "If it is meant to be that, pass --as siglip."
            )
        for role, slot in loss.slots.items():
            if role not in known:
                named = slot.word in SCALAR_NAMES[role]
                loss.roles.assign(
                    role, slot.name, by_declaration("its name") if named else by_fit("its effect")
                )
        return anchor

    def require_no_further_input(self, least: Placement) -> None:
        required = [name for name, default in after_towers(self.original).items() if default is REQUIRED]
        unknown = [name for name in required if name not in self.loss.roles.values()]
        if not set(unknown) <= {slot.name for slot in least.values()}:
            raise AuditError(
                f"The target needs {', '.join(unknown)}, so it seems to be more than a loss of two towers. "
                "To audit a SigLIP loss in it, wrap it in a function (x, y, temperature, bias)."
            )

    def not_placed(self, missing: list[str], anchor: SiglipCase) -> AuditError:
        family = None if refusal(self.loss, anchor) else other_family(self.loss, anchor)
        if family and not self.is_held_to_siglip:
            return AuditError(f"The target seems to be {family}. Of losses, only SigLIP's is specified.")
        seeming = f", and it seems to be {family}" if family else ""
        return AuditError(
            f"Cannot find the loss's {' and '.join(missing)}{seeming}. "
            f"Name the argument or attribute with --set role.NAME={missing[0]}, "
            "or audit a function (x, y, temperature, bias)."
        )

    def suppose(self, slots: Placement) -> None:
        """Start from a fresh copy, because a wrong guess overwrites scalars that mean something else."""
        self.loss.function, self.loss.slots = evaluating_copy(self.original, self.loss.options.device), slots

    def adopt(self, reading: Reading) -> None:
        self.suppose(reading.slots)
        self.loss.conventions.update(temperature=reading.temperature, normalisation=reading.normalisation)
        self.loss.position = reading.position

    def find_anchor(self, guesses: list[Placement], least: Placement) -> tuple[SiglipCase, list[Placement]]:
        """A case that the subject takes, and the placements under which it does."""
        loss, reasons = self.loss, []
        candidates = guesses if least in guesses else [*guesses, least]
        # One that builds its labels for a fixed batch holds that size.
        held = [n for n in fields_of(self.original).values() if type(n) is int and 2 < n <= max(SIZES)]
        for dtype, n in product(filter(loss.limits.allow, DTYPES), dict.fromkeys([ANCHOR.n, 64, 2, *held])):
            anchor, taken = ANCHOR.but(dtype=dtype, n=n), []
            for slots in candidates:
                self.suppose(slots)
                if not (reason := refusal(loss, anchor.but(lengths="unit"))):
                    taken.append(slots)
                elif slots == least:  # any other error may be our guess's doing
                    reasons.append(reason)
            if taken:
                return anchor, taken
        advice = (
            "It must accept two tensors of shape (n, D); wrap it in a function (x, y, temperature, bias)."
        )
        raise takes_no_call(loss, reasons, advice)

    def scalars_returned(self, slots: Placement, anchor: SiglipCase) -> int:
        loss = self.loss
        self.suppose(slots)
        outcome = attempt(lambda: len(loss(loss.batch(anchor.but(lengths="unit"))).returned.tensors), anchor)
        if outcome.violation:
            raise AuditError(f"The target is not a loss: {outcome.violation}. Reduce it in a wrapper.")
        return outcome.otherwise(1)

    def misfits(self, reading: Reading, anchor: SiglipCase) -> list[float]:
        """How far the subject is from the formula, with what matters most first."""
        self.adopt(reading)
        # One pair with no bias comes first: a wrong divisor, label or bias cannot then distort the reading.
        probes = [one_pair(self.loss, anchor), anchor, anchor.but(t=0.5, bias=2.5)]
        first, *others = (misfit(self.loss, case) for case in probes)
        gets_unit_rows = reading.normalisation == "caller"
        if gets_unit_rows and attempt(lambda: ignores_a_length(self.loss, anchor), anchor).value:
            first = math.inf
        # Unit rows suit every loss, so only the first probe may choose them.
        return [first, gets_unit_rows, *others]

    def plays(self, role: str, known: dict[str, Slot], anchor: SiglipCase) -> bool:
        """A slot that nothing names has the role only if it moves the loss in proportion to that scalar."""
        loss, (field, steps) = self.loss, STEPS[role]
        if role in known or loss.slots[role].word in SCALAR_NAMES[role]:
            return True

        def share_of_the_effect(case: SiglipCase, step: tuple[float, float]) -> float:
            low, high = (loss.batch(case.but(**{field: value})) for value in step)
            right = loss.expect(high).loss.value - loss.expect(low).loss.value
            return abs(float((loss(high).loss - loss(low).loss) / right))

        def in_proportion(case: SiglipCase) -> bool:
            small, large = (share_of_the_effect(case, step) for step in steps)
            return LEAST_SHARE < small < math.inf and math.isclose(small, large, rel_tol=SAME_SHARE)

        cases = one_pair(loss, anchor), anchor
        return any(attempt(partial(in_proportion, case), case).value for case in cases)


def one_pair(loss: Loss, anchor: SiglipCase) -> SiglipCase:
    """A loss that is made for one batch size gets that, since it would broadcast a single pair."""
    is_fixed = all(refusal(loss, anchor.but(n=n, lengths="unit")) for n in (2, 2 * anchor.n))
    return anchor.but(n=anchor.n if is_fixed else 1, bias=0.0, rows="opposite")


def ignores_a_length(loss: Loss, case: SiglipCase) -> bool:
    """A loss that normalises either tower meant to normalise both."""
    batch = loss.batch(case)
    same = loss.again(batch, batch)
    return any(same.admits(loss(batch.but(**{name: getattr(batch, name) * 8})).loss) for name in "xy")


def misfit(loss: Loss, case: SiglipCase) -> float:
    """Zero if the results are within their bounds, and otherwise the distance from the right loss."""

    def distance() -> float:
        results = loss.compared(case)
        if all(right.admits(actual) for actual, right in results.values()):
            return 0.0
        actual, right = results["loss"]
        return float((actual / right.value).abs().log().abs().nan_to_num(math.inf)) + math.ulp(0)

    return attempt(distance, case).otherwise(math.inf)
