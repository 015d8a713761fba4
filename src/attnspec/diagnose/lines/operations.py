"""Evidence from the recorded operations: the statements around the one that first goes wrong."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

from attnspec.diagnose.lines.branches import Clue
from attnspec.diagnose.lines.reading import Reading, carries_tokens
from attnspec.diagnose.lines.statements import Source, Statement
from attnspec.diagnose.lines.taping import Taping
from attnspec.inside.tape import Step, upstream

# The first wrong operation is likelier than what feeds it, and that than the last right one, unless
# something is seen to be wrong with what it is given.
THROWN_AWAY, WRONGLY_GIVEN, FIRST_WRONG, FEEDS_IT, LAST_RIGHT, CALLS_IT = 6.0, 4.5, 4.0, 3.0, 2.0, 1.5
FADING = 0.85  # for each statement further back


def fading(statements: Iterable[Statement], weight: float) -> list[Clue]:
    return [(one, weight * FADING**distance) for distance, one in enumerate(dict.fromkeys(statements))]


class Operations:
    def __init__(self, reading: Reading, source: Source, ran: list[Statement]) -> None:
        self.reading, self.source, self.ran = reading, source, ran
        self.steps_of: dict[Statement, list[Step]] = defaultdict(list)
        for step in reading.steps:
            for statement in self.statements(step):
                self.steps_of[statement].append(step)

    def statements(self, step: Step) -> list[Statement]:
        """Its own, and then those of its callers."""
        places = (place.rpartition(":") for place in step.lines)
        found = (self.source.at((file, int(number))) for file, _, number in places)
        return [statement for statement in found if statement and statement in self.ran]

    def own(self, steps: Iterable[Step]) -> list[Statement]:
        return [own for step in steps for own in self.statements(step)[:1]]

    def plain_definitions(self, statement: Statement) -> list[Statement]:
        """The statements behind what it reads that run no operation, such as the one that finds a scale."""
        return [one for one in self.source.definitions(statement, self.ran) if one not in self.steps_of]

    def with_definitions(self, clues: Iterable[Clue]) -> Iterator[Clue]:
        for statement, weight in clues:
            yield statement, weight
            for other in self.plain_definitions(statement) if weight > LAST_RIGHT else ():
                most = FEEDS_IT if other.holds(ast.BinOp, ast.Compare, ast.Constant) else CALLS_IT
                yield from self.with_definitions([(other, min(weight * FADING, most))])
                if other.guard and other.guard is not statement.guard:  # as that which picks a default
                    yield other.guard, CALLS_IT

    def thrown_away(self) -> Iterator[Clue]:
        """A statement that only computes, or a right stage that nothing reads."""
        used = set(self.reading.used)
        for statement, steps in self.steps_of.items():
            results = steps[-1].results if steps[-1].inputs else []  # a bare draw changes nothing
            if results and used.isdisjoint(steps) and not any(one.kept or one.readers for one in results):
                if isinstance(statement.node, ast.Expr):
                    yield statement, THROWN_AWAY
                elif self.reading.proves(steps[-1]):
                    yield statement, FEEDS_IT

    def around(self, step: Step) -> Iterator[Clue]:
        reading, own = self.reading, self.own([step])
        feeding = upstream(step.inputs, lambda other: other not in reading.cleared)
        misplaced = [other for other in feeding if reading.patterns.get(other) is False]
        right = {value.step for other in (*feeding, step) for value in other.inputs} & reading.cleared
        latest_first = [other for other in reversed(reading.used) if other in right]
        last_right = sorted(latest_first, key=carries_tokens, reverse=True)
        unfinished = last_right[:1] if reading.is_premature(step) else []
        for other in unfinished:  # it may have had no effect, as with a mask that hides nothing
            feeding += upstream(other.inputs, lambda side: not carries_tokens(side))
        yield from self.with_definitions(fading([*self.own(unfinished), *own], FIRST_WRONG))
        if reading.has_a_wrong_factor(step):
            definitions = (other for one in own for other in self.plain_definitions(one))
            yield from fading((other for other in definitions if other.holds(ast.BinOp)), WRONGLY_GIVEN)
        yield from self.with_definitions(fading(self.own(misplaced[:1]), WRONGLY_GIVEN))
        yield from self.with_definitions(fading(self.own(reversed(feeding)), FEEDS_IT))
        yield from fading(self.own(last_right), LAST_RIGHT)
        yield from fading(self.statements(step)[1:], CALLS_IT)

    def at_the_end(self) -> list[Clue]:
        """Every number is right, so they are in the wrong places, or are not yet the answer."""
        reading = self.reading
        moves = [step for step in reading.used if step not in reading.cleared and step.name != "to_copy"]
        returns = [one for one in self.ran if isinstance(one.node, ast.Return)]
        last = next(filter(None, map(self.statements, reversed(reading.used))), [])
        return fading([*self.own(moves), *last, *returns[-1:]], FIRST_WRONG)

    def clues(self, *, against_oracle: bool, in_tiles: bool) -> Iterator[Clue]:
        """Only a result that differs from the oracle's must have left its stages."""
        reading = self.reading
        yield from self.thrown_away()
        if not against_oracle and (step := reading.first_overwriting()):
            yield from fading(self.own([step]), THROWN_AWAY)
        firsts = [reading.first_breakdown()]
        if against_oracle:
            wrong = reading.first_wrong()
            # A tile's running maximum and sum are no stage, though they may be right.
            is_unsure = wrong and in_tiles and reading.follows_a_part(wrong)
            firsts += [reading.first_coarse(), None if is_unsure else wrong]
            if not (wrong or any(firsts)) and reading.is_beyond_rounding:
                yield from self.at_the_end()
        if first := min(filter(None, firsts), key=lambda step: step.number, default=None):
            yield from self.around(first)


def operation_clues(
    taping: Taping, source: Source, ran: list[Statement], *, against_oracle: bool, in_tiles: bool
) -> list[Clue]:
    tape = taping.backward_tape if taping.is_about_a_gradient else taping.tape
    if tape is None or not any(step.lines for step in tape.steps):  # autograd is right about what it sees
        return [(statement, FIRST_WRONG) for statement in ran if statement.stops_gradients]
    clues = Operations(Reading(taping, tape), source, ran).clues(
        against_oracle=against_oracle, in_tiles=in_tiles
    )
    return list(dict(sorted(clues, key=lambda clue: clue[1])).items())  # the weightiest of each statement
