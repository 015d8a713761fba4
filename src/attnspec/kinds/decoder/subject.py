"""A language model as the laws see it: tokens in, logits out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from attnspec.core.cases import Case
from attnspec.core.compare import Bounded, assert_within
from attnspec.core.contract import Contract
from attnspec.core.errors import AuditError, Rejected
from attnspec.core.options import Options
from attnspec.core.precision import CONVENTIONS, precision_of
from attnspec.core.reasons import by_declaration, by_fit
from attnspec.core.trial import compared, subject_code
from attnspec.infer.roles import assign_named_roles, assign_users_roles
from attnspec.infer.signatures import REQUIRED, parameters_of
from attnspec.infer.vocabulary import names
from attnspec.inside import inspected
from attnspec.inside.arguments import Place, by_name, copied, cycled, is_float, rebuilt
from attnspec.inside.copies import copy_of
from attnspec.inside.noise import jittered
from attnspec.inside.opening import Opening
from attnspec.kinds.decoder.cases import LONGEST, DecoderCase, Inputs
from attnspec.kinds.decoder.signature import FORBIDDEN, ROLES, Result, comparable, declared


@dataclass(frozen=True)
class Form:
    """What probing found beyond roles and conventions. `Decode` says what each field means."""

    alphabet: Tensor
    lengths: Sequence[int]
    ignore_index: int
    smoothing: float
    trains_on_targets: bool
    opening: Opening
    capacity: int
    original: Contract | None


class Decode(inspected.Inspected):
    kind: ClassVar[str] = "decoder"
    choices: ClassVar = {
        "weights": ("random", "real"),
        "logits": ("all", "all_with_targets", "all_without_targets", "last"),
        "targets": ("aligned", "shifted_inside"),
        "loss": ("cross_entropy", "with_auxiliary"),
        "labels": ("hard", "smoothed"),
        "padding_mask": ("keep", "keep_bool", "block"),
        "cached_mask": ("whole", "new"),
        "positions": ("per_row", "shared"),
        "packing": ("document_ids", "position_ids"),
        "packed_positions": ("restart", "continue"),
        **inspected.CHOICES,
        "float32_products": CONVENTIONS["float32_products"],
    }
    declarable = (
        "vocabulary",
        "length",
        "ignore_index",
        "label_smoothing",
        "remote_code",
        *inspected.SETTINGS,
    )
    # Each finer feature, with those that it is a part of.
    implies: ClassVar = {
        "ignored": ("loss",),
        "left_padding": ("padding",),
        "right_padding": ("padding",),
        "prefill": ("cache",),
        "chunks": ("cache",),
        "cached_batches": ("cache", "batches"),
        "cached_padding": ("cache", "padding"),
        "beyond": ("sites",),
    }
    features = (
        *("loss", "padding", "packing", "cache", "positions", "training", "gradients", "against"),
        *("batches", "other_lengths", "sites", *implies),
    )

    def __init__(self, module: Any, options: Options) -> None:
        super().__init__(module, options)
        self.parameters = parameters_of(module)
        self.first_parameter = next(iter(self.parameters), "")
        self.parameters.pop(self.first_parameter, None)
        self.pad_ids = sorted({int(token) for token in declared(module, "pad_id", "ignore_index")})
        assign_users_roles(self, self.parameters, ROLES)
        assign_named_roles(self, self.parameters, ROLES)
        positions = self.roles.get("positions", "")
        if type(self.parameters.get(positions)) is int and not self.roles.is_the_users(positions):  # pos=0
            self.roles["start"] = self.roles.pop("positions")
        if (mask := self.roles.get("real")) in names("pad_tokens"):
            self.conventions.pin("padding_mask", "block", by_declaration(f"its parameter {mask}"))
        self.alphabet = torch.zeros(1, dtype=torch.long)  # the tokens to draw; 0 is safe until they are found
        self.lengths: Sequence[int] = range(1, LONGEST + 1)  # that it takes without a cache
        self.ignore_index = -100
        self.smoothing = 0.0  # the share of each label that its loss spreads over all classes
        self.trains_on_targets = False  # it cannot run in training mode without them
        self.opening = Opening()
        self.capacity = LONGEST  # of its cache, in tokens
        self.original: Decode | None = None
        self.jittered: dict[str, list[nn.Module]] = {}

    def form(self) -> Form:
        return Form(
            alphabet=self.alphabet,
            lengths=self.lengths,
            ignore_index=self.ignore_index,
            smoothing=self.smoothing,
            trains_on_targets=self.trains_on_targets,
            opening=self.opening,
            capacity=self.capacity,
            original=self.original.contract() if self.original else None,
        )

    def take_form(self, form: Form) -> None:
        self.alphabet, self.lengths = form.alphabet, form.lengths
        self.ignore_index, self.smoothing = form.ignore_index, form.smoothing
        self.trains_on_targets = form.trains_on_targets
        self.opening, self.capacity = form.opening, form.capacity
        if self.original and form.original:
            self.original.sign(form.original)

    def is_like_transformers(self) -> bool:
        return self.first_parameter == "input_ids"

    def writes_at_positions(self) -> bool:
        """Whether only its positions could tell a cache inside it where the new tokens go."""
        has_no_other_way = self.roles.keys().isdisjoint(["cache", "start"])
        return "positions" in self.roles and has_no_other_way and self.limits.allow("cache")

    def requires(self, role: str) -> bool:
        return role in self.roles and self.parameters[self.roles[role]] is REQUIRED

    def takes(self, case: Case) -> bool:
        """Any of its lengths, so that a boundary can be found between those that are generated."""
        rounded = self.adapt(case).size("length")
        return case.size("length") in self.lengths and super().takes(case.but(length=rounded))

    def inputs(self, case: DecoderCase) -> Inputs:
        inputs = Inputs(case.draw(self.alphabet, "tokens"))
        if case.padding:
            inputs = inputs.but(real=case.real())
        if case.packed:
            documents, positions = case.documents()
            inputs = inputs.but(documents=documents, positions=positions)
        elif case.positions or case.padding in ("left", "both"):
            # Like transformers' generate: a model that takes positions is told where each row starts.
            inputs = inputs.but(positions=(inputs.is_real().cumsum(1) - 1).clamp(min=0))
        if not self.limits.allow("positions") and not self.requires("positions"):
            inputs = inputs.but(positions=None)
        if case.loss and self.conventions["logits"] in ("all", "all_with_targets"):
            inputs = inputs.but(targets=case.draw(self.alphabet, "targets"))
        return inputs

    def rewritten(self, case: DecoderCase, inputs: Inputs, where: Tensor) -> Inputs:
        """The inputs, with a different token wherever `where` holds."""
        size = len(self.alphabet)
        moved = torch.searchsorted(self.alphabet, inputs.tokens) + case.draw(torch.arange(1, size), "rewrite")
        return inputs.but(tokens=self.alphabet[moved % size].where(where, inputs.tokens))

    def keywords(self, inputs: Inputs, **caching: Any) -> dict[str, Any]:
        """The inputs in the model's own terms, with stand-ins for what it cannot do without."""
        given = {role: x for role, x in vars(inputs).items() if x is not None} | caching
        stand_ins = {"targets": inputs.tokens, "real": inputs.is_real(), "positions": inputs.places()}
        stand_ins |= {"documents": torch.ones_like(inputs.tokens)}
        needed: dict[str, Any] = {**stand_ins, "cache": None, "start": 0}
        given = {"use_cache": False} | {k: v for k, v in needed.items() if self.requires(k)} | given
        if self.conventions["logits"] == "all_with_targets" and not caching:
            given.setdefault("targets", inputs.tokens)
        if (real := given.get("real")) is not None:
            encodings = {"keep": real.long(), "keep_bool": real, "block": ~real}
            given["real"] = encodings[self.conventions["padding_mask"]]
        if "positions" in given and self.conventions["positions"] == "shared":
            positions = given.pop("positions")
            if inputs.real is None and inputs.documents is None:
                given["positions"] = positions[0]
            elif self.requires("positions"):
                given["positions"] = inputs.places()[0] + caching.get("start", 0)
        return self.from_the_example(*inputs.tokens.shape) | {
            name: given[role] if role == "cache" else self.placed(given[role])
            for role, name in self.roles.items()
            if role in given
        }

    @cached_property
    def example(self) -> dict[str, Any]:
        """One that was only found beside the target is read only if the model cannot do without it."""
        required = {name for name, default in self.parameters.items() if default is REQUIRED}
        if not (example := self.options.example) or not (example.asked or required - {*self.roles.values()}):
            return {}
        named, _ = by_name(example, self.module)
        if not isinstance(tokens := named.get(self.first_parameter), Tensor) or tokens.ndim != 2:
            raise AuditError(
                f"Cannot use {example}: its {self.first_parameter} must be tokens of shape (B, L)."
            )
        return named

    def from_the_example(self, batch: int, length: int) -> dict[str, Any]:
        """Its arguments of unknown role. All samples get its first, since the laws move tokens about."""
        if not self.example:
            return {}
        own_batch, own_length = self.example[self.first_parameter].shape

        def fitted(_: Place, value: Any) -> Any:
            if isinstance(value, Tensor) and value.shape[:1] == (own_batch,):
                value = cycled(value[:1], 0, batch)
                value = cycled(value[:, :1], 1, length) if value.shape[1:2] == (own_length,) else value
            return self.placed(copied(value))

        known = (self.first_parameter, *self.roles.values())
        return {name: rebuilt(value, fitted) for name, value in self.example.items() if name not in known}

    def placed(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(self.options.device, copy=True, memory_format=torch.contiguous_format)

    def completed(self, case: DecoderCase, inputs: Inputs) -> Inputs:
        lacks_targets = case.training and self.trains_on_targets and inputs.targets is None
        return inputs.but(targets=inputs.tokens) if lacks_targets else inputs

    def call(
        self, case: DecoderCase, inputs: Inputs, module: nn.Module, *, grad: bool = False, **caching: Any
    ) -> Result:
        # A law may cut its case to any length. The case's own was chosen, perhaps to show an accident.
        if not caching and (length := inputs.tokens.shape[1]) != case.length and length not in self.lengths:
            raise Rejected(by_fit(f"it takes no {length} tokens"))
        inputs = self.completed(case, inputs)
        tokens, keywords = self.placed(inputs.tokens), self.keywords(inputs, **caching)
        for name in self.example.keys() & keywords.keys() - self.roles.values():
            keywords[name] = rebuilt(
                keywords[name], lambda _, x: x.to(case.torch_dtype) if is_float(x) else x
            )
        torch.manual_seed(case.seed)  # the same dropout in each call of a case
        with subject_code({"tokens": tokens, **keywords}), torch.set_grad_enabled(grad):
            returned = self.run(module, (tokens,), keywords, stateful=bool(caching))
        return Result(returned, tuple(vars(module).get(name) for name in ("loss", "last_loss")))

    def ready(self, case: DecoderCase, module: nn.Module | None = None) -> nn.Module:
        """The module to call. Training may update its statistics, so that happens on a copy."""
        module = self.copy_in(case.dtype) if module is None else module
        return copy_of(module).train() if case.training else module

    def logits(self, case: DecoderCase, inputs: Inputs, module: nn.Module | None = None) -> Tensor:
        module, (batch, length) = self.ready(case, module), inputs.tokens.shape
        if self.conventions["logits"] != "last":
            return comparable(self.call(case, inputs, module).logits(batch, length))
        results = (self.call(case, inputs[:, : end + 1], module) for end in range(length))
        return comparable(torch.cat([result.logits(batch, 1, or_last=True) for result in results], 1))

    def neighbours(self, case: DecoderCase) -> list[nn.Module]:
        if case.dtype not in self.jittered:
            longest = max(self.limits.sizes.get("length", [1]))
            self.jittered[case.dtype] = jittered(
                self.copy_in(case.dtype), self.precision(case.torch_dtype), longest
            )
        return self.jittered[case.dtype]

    def noise(self, case: DecoderCase, inputs: Inputs) -> Tensor:
        """How far apart rounding can put two right results; see `spec/decoder.md`."""
        up, down = (self.logits(case, inputs, module)[inputs.is_real()] for module in self.neighbours(case))
        return spread(up, down, case.torch_dtype)

    def assert_same(
        self, case: DecoderCase, actual: Tensor, expected: Tensor, inputs: Inputs, where: Tensor, what: str
    ) -> None:
        """`expected` are the logits of `inputs`, and they are judged at the positions `where` (B, L)."""
        agree = actual.shape == expected.shape and actual[where].equal(expected[where])
        noise = torch.zeros(()) if agree else self.noise(case, inputs)
        if not agree or not expected[where].isfinite().all():
            assert_within(actual, Bounded(expected, noise).only(where[..., None]), what)
        else:
            compared(bool(where.any()))


def spread(up: Tensor, down: Tensor, dtype: torch.dtype) -> Tensor:
    last_roundings = 2 * precision_of(dtype, "float32").u * up.abs() * (up > FORBIDDEN)
    return ((up - down).abs() + last_roundings).nan_to_num(0, 0, 0).max()
