"""What diagnosis needs to know about attention."""

from typing import Any

from attnspec.core.cases import Axes
from attnspec.diagnose.boundary import Boundary
from attnspec.diagnose.diagnoser import Diagnoser, Test
from attnspec.diagnose.lines.stages import Stages
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.diagnosis import words
from attnspec.kinds.attention.diagnosis.explain import explain
from attnspec.kinds.attention.diagnosis.history import unsteadiness
from attnspec.kinds.attention.diagnosis.recover import attention_matrices
from attnspec.kinds.attention.diagnosis.stages import stages_of
from attnspec.kinds.attention.subject import Attend


class AttentionDiagnoser(Diagnoser[Attend, AttentionCase]):
    def explain(self, case: AttentionCase, boundary: Boundary) -> str | None:
        return explain(self.subject, case, boundary)

    def unsteadiness(self, case: AttentionCase) -> str | None:
        return unsteadiness(self.subject, case)

    def illustrate(self, case: AttentionCase) -> dict[str, Any]:
        return attention_matrices(self.subject, case)

    def stages(self, case: AttentionCase) -> Stages:
        return stages_of(case, self.subject.conventions)

    def lively(self, case: AttentionCase) -> dict[str, Any]:
        # Some subjects take only squares. No other size is 6.
        square = {"queries": None} if case.rows == case.keys else {}
        sizes = square | self.ample_sizes(case.but(**square)) | {"width": max(case.width, 6)}
        return sizes | {"scores": "normal", "values": "normal", "bias": case.bias and "normal"}

    def variants(self, case: AttentionCase, axes: Axes) -> list[AttentionCase]:
        lively = case.but(seed=case.seed + 1)
        for name, dull in {
            "scores": ("integers", "zero", "one_power_of_two"),
            "values": ("integers",),
        }.items():
            if getattr(case, name) in dull and "normal" in axes.get(name, ()):
                lively = lively.but(**{name: "normal"})
        dense = lively.scores == "sparse" and "normal" in axes.get("scores", ())  # sparse ones skip channels
        return [case, lively, lively.but(seed=case.seed + 2, scores="normal" if dense else lively.scores)]

    def relations(self, case: AttentionCase) -> list[tuple[str, Test, dict[str, Any]]]:
        level = {"queries": None, "keys": max(case.rows, case.keys)}
        every: list[tuple[str, Test, dict[str, Any]]] = [
            ("more keys than queries", lambda case: case.rows < case.keys, level),
            ("more queries than keys", lambda case: case.rows > case.keys, level),
            (
                "a value width other than the head width",
                lambda c: c.channels != c.width,
                {"value_width": None},
            ),
        ]
        return [(text, holds, undone) for text, holds, undone in every if holds(case)]

    def untied(self, case: AttentionCase) -> list[AttentionCase]:
        return [case.but(queries=case.keys, keys=3)] if case.queries is None and case.keys > 8 else []

    def ample_sizes(self, case: AttentionCase) -> dict[str, Any]:
        least = {"batch": 2, "kv_heads": 2, "keys": 5, "width": 3}
        sizes = {name: max(size, getattr(case, name)) for name, size in least.items()}
        return sizes | {"queries": case.queries and max(case.queries, 3)}

    def substitutes(self, name: str) -> list[tuple[str, Any]]:
        if name == "dtype":  # a wider one runs out of range too, at larger scores
            return [("scores", "large"), ("group", 2), ("kv_heads", 2)]
        hiding = {"causal": True, "window": (1, 0), "mask": "random", "padding": "left", "lengths": "keys"}
        if name in hiding:
            return list(hiding.items())
        more_heads: list[tuple[str, Any]] = [("group", 2), ("kv_heads", 2)]
        # A causal first query sees one key, however many there are.
        return [*more_heads, ("causal", True)] if name == "keys" else more_heads

    def uses(self, case: AttentionCase, name: str, off: Any) -> bool:
        return super().uses(case, name, off) or (name == "bias" and case.additive_mask)

    def wider(self, case: AttentionCase, name: str) -> list[tuple[str, Test]]:
        def any_of(*names: str) -> Test:
            return lambda case: any(getattr(case, name) for name in names)

        groups = {
            "the causal rule or a window": ("causal", "window"),
            "hidden keys": ("causal", "window", "mask", "padding", "lengths"),
        }
        wider = [(text, any_of(*names)) for text, names in groups.items() if name in names]
        if name == "queries" and case.rows != case.keys:
            wider.append(
                ("unequal numbers of queries and keys", lambda c: c.rows != c.keys or c.lengths == "keys")
            )
        if name in ("kv_heads", "group"):
            # With three axes, a subject cannot tell samples from heads.
            wider.append(("heads > 1", lambda case: (case.batch if case.axes == 3 else case.heads) > 1))
        return wider

    def noun(self, name: str) -> str:
        return words.NOUNS.get(name) or super().noun(name)

    def is_obvious(self, case: AttentionCase, name: str, most: int) -> bool:
        # A test of dropout needs many weights to count, whatever the fault needs.
        return bool(case.dropout) or (name in ("keys", "width") and most == 1)

    def describe(self, name: str, failing: list[Any], every: bool) -> str | None:
        return words.describe(name, failing, every)
