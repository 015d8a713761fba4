"""An attention function as the laws see it: the specification's inputs in, its outputs back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor, nn

from attnspec.core import precision
from attnspec.core.autodiff import Returned, invoke
from attnspec.core.compare import assert_within
from attnspec.core.errors import Misshapen, Rejected, assume
from attnspec.core.options import FRAMEWORKS, PACES, Options
from attnspec.core.reasons import absent
from attnspec.core.subject import C, Subject
from attnspec.frameworks.detect import Bridge
from attnspec.inside.history import drop_history
from attnspec.inside.weights import fill_unset
from attnspec.kinds.attention import layouts, values
from attnspec.kinds.attention.arguments import parameter_of, spell, strides_for
from attnspec.kinds.attention.bounds import Expected
from attnspec.kinds.attention.cases import CONTEXT, AttentionCase
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.options import IMPLIES, OPTIONS, Option
from attnspec.kinds.attention.oracle import Upstream
from attnspec.kinds.attention.rows import CHOSEN_ROWS, assert_rows_within, telling_rows
from attnspec.kinds.attention.signature import read_signature
from attnspec.kinds.attention.spelling import lengths_of
from attnspec.kinds.attention.strides import placed

LAYOUTS = (*layouts.PADDED, *layouts.MERGED, *layouts.PACKED)
CHOICES = {
    "layout": LAYOUTS,
    "output_layout": LAYOUTS,
    "causality": ("optional", "always"),
    "causal": ("top_left", "bottom_right"),
    "ragged_corner": ("sample", "tensor"),
    "lengths_cover": ("keys", "both"),
    "mask": ("keep", "block", "additive"),
    "float_mask": ("additive", "binary"),
    "padding": ("block", "keep"),
    "window": ("pair", "size"),
    "window_edge": ("inclusive", "exclusive", "halved"),
    "window_reach": ("both", "left", "causal"),
    "grouping": ("blocks", "cycle"),
    "empty_rows": ("zeros", "mean", "nan", "other"),
    "dropout": ("rate", "layer"),
    "lse_gradient": ("flows", "stopped"),
    "dropout_heads": ("independent", "shared"),
    **precision.CONVENTIONS,
    "framework": FRAMEWORKS,
    "pace": PACES,
}
MOST_SCORES = 100_000  # that the oracle computes for one call
Slot = tuple[int, str]  # where a result is among the returned tensors, and its layout
UNNAMED = ("batches", "heads", "equal_lengths", "no_offset")  # features that no setting names
IMPLIED = IMPLIES | {"lse_backward": ("lse", "backward")}


@dataclass(frozen=True)
class Habits:
    """What probing finds out about calling a subject, beyond its roles, conventions and limits."""

    slots: dict[tuple[str, ...], dict[str, Slot]]
    sizes_by_flag: dict[tuple[str, bool], tuple[int, ...]]
    framework: str | None


class Attend(Subject):
    kind: ClassVar[str] = "attention"
    choices = CHOICES
    declarable = ("width_multiple", "min_width", "max_width", "length_multiple", "max_length")
    rare: ClassVar = {
        ("grouping", "cycle"): "Query heads share key heads as 0,1,0,1, where most libraries have 0,0,1,1.",
        ("dropout_heads", "shared"): "All heads drop the same weights.",
        ("lse_gradient", "stopped"): "No gradient flows through the log-sum-exp, so merging chunks by it "
        "gives wrong gradients.",
    }
    features = (*(name for name in IMPLIED if name not in UNNAMED), "3_axes", "2_axes")
    implies = IMPLIED

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(options)
        self.function, self.bridge = function, Bridge(self)
        if isinstance(function, nn.Module) and (unset := fill_unset(function)):
            self.notes.append(f"These looked uninitialised, and got values in the copy: {', '.join(unset)}.")
        self.signature = read_signature(function, self)
        self.slots: dict[tuple[str, ...], dict[str, Slot]] = {}  # for each set of extras asked for
        # For a size, and for each side of the causal flag, the only values taken there.
        self.sizes_by_flag: dict[tuple[str, bool], tuple[int, ...]] = {}

    def __call__(self, inputs: Inputs) -> "Result":
        return self.run(inputs, self.arguments(inputs))

    def arguments(self, inputs: Inputs) -> dict[str, Any]:
        return spell(inputs, self.signature, self.conventions, self.options.device)

    def run(self, inputs: Inputs, arguments: dict[str, Any]) -> "Result":
        if isinstance(self.function, nn.Module):
            self.function.train(inputs.form.training and inputs.dropout > 0)
            drop_history(self.function)
        wrt = [parameter_of(name, self.signature) for name in inputs.form.wrt]
        returned = invoke(self.function, arguments, len(self.signature.positional), wrt, self.bridge.call)
        return Result(self, inputs, returned)

    def expect(self, inputs: Inputs, **how: Any) -> Expected:
        """The oracle's answer under this subject's conventions. Skips a case that overflows its dtype."""
        expected = Expected(inputs, self.conventions, **how)
        assume(expected.in_range)
        return expected

    def assert_right(self, inputs: Inputs) -> None:
        """Hold everything that the call returns to the oracle: in a large call, its telling rows."""
        result = self(inputs)
        batch, heads, queries, keys = inputs.scores_shape
        affordable = max(CHOSEN_ROWS, MOST_SCORES // (batch * heads * keys))
        rows = None if queries <= affordable else telling_rows(result.output, affordable, inputs.form.seed)
        expected = self.expect(inputs, rows=rows)
        for name in ("output", *inputs.form.returns):
            assert_rows_within(result[name], getattr(expected, name), rows, name)

    def assert_right_gradients(self, case: AttentionCase, result: "Result", expected: Expected) -> None:
        has_keys, output = expected.exact.has_keys, result.output.detach().cpu()
        # A row with no key has a clause of its own. If it is zero, its gradient must vanish too.
        assume(output.isfinite().logical_or(has_keys).all())
        flowing = has_keys | (output == 0).all(-1, keepdim=True)
        flows = {"output": values.upstream(case, output, "output") * flowing}
        for extra in result.inputs.form.returns:
            wanted = (
                result.raw(extra).requires_grad if extra == "weights" else self.limits.allow("lse_backward")
            )
            if wanted:
                flows[extra] = values.upstream(case, result[extra], extra) * has_keys
        actual, bounds = result.gradients(flows), expected.gradients(Upstream(**flows))
        for name, gradient in actual.items():
            assert_within(gradient, bounds[name], f"d{name}")

    def assert_wholly_right(self, case: AttentionCase) -> None:
        """Every row of the output, and any gradients that the case asks for."""
        inputs = case.inputs()
        result, expected = self(inputs), self.expect(inputs)
        assert_within(result.output, expected.output)
        if case.wrt:
            self.assert_right_gradients(case, result, expected)

    def assert_agrees(self, case: AttentionCase) -> None:
        assume(not (case.dropout and case.training))
        if case.wrt:
            self.assert_wholly_right(case)
        else:
            self.assert_right(case.inputs())

    def form(self) -> Habits:
        return Habits(self.slots, self.sizes_by_flag, self.bridge.framework)

    def take_form(self, form: Habits) -> None:
        self.slots, self.sizes_by_flag, self.bridge.framework = form.slots, form.sizes_by_flag, form.framework

    def exercise(self, case: AttentionCase) -> None:
        result = self(case.inputs())
        if case.wrt:
            if not result.raw("output").requires_grad:
                raise Rejected(absent("its output is not differentiable"))
            result.gradients({"output": values.upstream(case, result.output, "output")})

    def adapt(self, case: C) -> C:
        assert isinstance(case, AttentionCase)
        adapted = self.sized(case)
        for option in OPTIONS.values():
            if option.nearby and option.holds(adapted):
                adapted = self.inside_domain(adapted, option)
        return adapted  # type: ignore[return-value]

    def inside_domain(self, case: AttentionCase, option: Option) -> AttentionCase:
        """Keep the option on, and leave the part of it that the subject refuses."""

        def is_outside(case: AttentionCase) -> bool:
            return any(
                part.name in refused for refused in self.limits.conflicts(case) for part in option.parts
            )

        if option.nearby is None or not is_outside(case):
            return case
        others = (self.sized(case.but(**changes)) for changes in option.nearby(case))
        return next((other for other in others if not is_outside(other)), case)

    def moves_for_flag(self, case: AttentionCase) -> dict[str, int]:
        """The nearest sizes that it takes on this side of the causal flag, where they are others."""
        return {
            name: next((larger for larger in sizes if larger > size), sizes[-1])
            for (name, causal), sizes in self.sizes_by_flag.items()
            if causal == case.causal and (size := getattr(case, name)) not in (None, *sizes)
        }

    def sized(self, case: AttentionCase) -> AttentionCase:
        """The nearest case that its layout, its sizes and its way of spelling options allow."""
        changes: dict[str, Any] = {}
        layout = layouts.with_axes(self.conventions["layout"], case.axes)
        if "H" not in layout and "E" not in layout:
            changes |= {"kv_heads": 1, "group": 1}
        if "B" not in layout and "T" not in layout:
            changes["batch"] = 1
        if case.window and self.conventions["window"] == "size":
            size = next(side for side in case.window if side is not None)
            right = {"both": size, "left": None, "causal": 0}[self.conventions["window_reach"]]
            changes["window"] = (size, right)
        if case.lengths in ("keys", "some_empty") and self.conventions["lengths_cover"] == "both":
            changes["lengths"] = "both"
        if case.offset is not None and not case.causal:  # the offset belongs to the causal rule
            changes["offset"] = None
        adapted = super().adapt(case.but(**changes) if changes else case)
        if moves := self.moves_for_flag(adapted):
            flipped = adapted.but(causal=not adapted.causal, offset=None)
            # The flag and the sizes take turns to give way, so that both are tested.
            flips = case.seed % 2 == 0 and not self.moves_for_flag(flipped)
            adapted = flipped if flips else adapted.but(**moves)
        # It is a multiple of any tile, and past the ladders on which limits are learnt.
        if CONTEXT in (case.queries, case.keys) and "max_length" not in self.options.settings:
            adapted = adapted.but(**{n: CONTEXT for n in ("queries", "keys") if getattr(case, n) == CONTEXT})
        return adapted


@dataclass(frozen=True)
class Result:
    subject: Attend
    inputs: Inputs
    returned: Returned

    @property
    def output(self) -> Tensor:
        return self["output"]

    @cached_property
    def query_lengths(self) -> Tensor:
        return lengths_of(self.inputs)[0]

    def slot(self, name: str) -> Slot:
        slots = self.subject.slots.get(self.inputs.form.returns, {})
        if name not in slots or slots[name][0] >= len(self.returned.tensors):
            raise Misshapen(f"it returned no {name}")
        index, layout = slots[name]
        return index, layouts.with_axes(layout, self.inputs.form.axes)

    def shape(self, name: str) -> tuple[int, ...]:
        *rows, keys = self.inputs.scores_shape
        return *rows, {"output": self.inputs.v.shape[3], "weights": keys, "lse": 1}[name]

    def raw(self, name: str) -> Tensor:
        return self.returned.tensors[self.slot(name)[0]]

    def shape_in(self, name: str, layout: str) -> tuple[int, ...]:
        return layouts.shape_in(layout, self.shape(name), self.query_lengths)

    def __getitem__(self, name: str) -> Tensor:
        """The output, weights or lse, as (B, H, L, ·) on the CPU."""
        raw, layout = self.raw(name), self.slot(name)[1]
        if raw.shape != (shape := self.shape_in(name, layout)):
            raise Misshapen(f"{name} has shape {list(raw.shape)}; expected {list(shape)}")
        return layouts.restore(raw.detach().cpu(), layout, self.shape(name), self.query_lengths)

    def gradients(self, flows: dict[str, Tensor]) -> dict[str, Tensor]:
        """The gradient of each input that asked for one, given the gradients that flow into the results."""
        inputs, subject = self.inputs, self.subject
        query_lengths, key_lengths = lengths_of(inputs)
        upstream = {}
        for name, flow in flows.items():
            index, layout = self.slot(name)
            arranged = layouts.arrange(flow, layout, query_lengths).to(self.raw(name).dtype)
            upstream[index] = placed(arranged, strides_for("upstream", inputs), subject.options.device)
        found = self.returned.gradients(upstream)
        layout = layouts.with_axes(subject.conventions["layout"], inputs.form.axes)
        gradients = {}
        for name in inputs.form.wrt:
            gradient, shape = found[parameter_of(name, subject.signature)].cpu(), getattr(inputs, name).shape
            lengths = query_lengths if name == "q" else key_lengths
            in_layout = name in ("q", "k", "v")
            gradients[name] = (
                layouts.restore(gradient, layout, shape, lengths) if in_layout else gradient.reshape(shape)
            )
        return gradients
