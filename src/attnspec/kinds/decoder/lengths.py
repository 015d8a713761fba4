"""Finds the lengths and the batch sizes that a model takes, and what accounts for those that it does not."""

import bisect
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor, nn

from attnspec.core.contract import Offer
from attnspec.core.errors import AuditError
from attnspec.core.reasons import Reason, Source, by_declaration, by_fit, by_user
from attnspec.infer.attempt import attempt, nearest, refusal, restrict_sizes
from attnspec.infer.declarations import declarations, holders
from attnspec.infer.vocabulary import names, words_of
from attnspec.kinds.decoder.cases import LENGTHS, DecoderCase
from attnspec.kinds.decoder.subject import Decode

CAP = 1030  # tokens
MOST_LOGITS = 2**22  # in one row, which lowers the cap for a large vocabulary
CAP_FOR_LAST_LOGITS = 33  # each position costs a call
ROUND_LENGTHS = (4, 32, 64, 128, 256, 512, 1024)  # which a model that works in blocks may take alone
SPARE_ROWS = 2  # OPT's and RoBERTa's positions start at row 2 of their tables
Outcomes = dict[int, Reason | None]


def obstacle(model: Decode, case: DecoderCase) -> Reason | None:
    """A refusal, or else logits of the wrong shape, as when it crops its tokens or a mask broadcasts."""
    if limit := model.limits.against(case.features()):
        return limit.because
    outcome = attempt(lambda: model.exercise(case), case)
    return misshapen(outcome.violation, case) if outcome.violation else outcome.refusal


def misshapen(violation: AssertionError, case: DecoderCase) -> Reason:
    """A call that returns at all came nearer to working than any that raised."""
    return Reason(Source.ACCIDENT, str(violation).removeprefix("it "), progress=(sys.maxsize,), case=case)


def table_lengths(module: nn.Module) -> Iterator[int]:
    """The sides of what may be a table of positions or a mask: any tensor but a layer's weights."""
    for part in module.modules():
        if isinstance(part, nn.Embedding):
            yield part.num_embeddings
        elif not isinstance(part, nn.Linear):
            held = [*part.parameters(recurse=False), *part.buffers(recurse=False), *vars(part).values()]
            for tensor in held:
                is_table = isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor) and tensor.ndim > 1
                yield from tensor.shape if is_table else ()


def stated_lengths(module: nn.Module) -> Iterator[int]:
    for _, fields in holders(module, configs=True):
        for name, value in fields.items():
            if type(value) is int and not set(words_of(str(name))).isdisjoint(names("length_word")):
                yield value


def own_lengths(module: nn.Module) -> set[int]:
    return {length for length in (*table_lengths(module), *stated_lengths(module)) if length > 1}


def promised_length(module: nn.Module) -> int:
    """The context that the model as a whole declares, or 0. A part's table may be longer than is needed."""
    parts = dict(module.named_children())
    found = declarations(module, names("context_length", "block_length"), (int,))
    return min((one.value for one in found if one.path.split(".")[0] not in parts), default=0)


def longest_taken(taken: int, refused: int, refuses: Callable[[int], object]) -> int:
    between = range(taken + 1, refused)
    return taken + bisect.bisect(between, False, key=lambda length: bool(refuses(length)))


def ceiling(model: Decode) -> tuple[int, Reason]:
    """The longest length to try."""
    cap = CAP_FOR_LAST_LOGITS if model.conventions["logits"] == "last" else CAP
    cap = model.declared_size("length") or min(cap, max(MOST_LOGITS // len(model.alphabet), 70))
    if cap < 2:
        raise AuditError("length must be 2 or more, so that a token has a future.")
    declared = declarations(model.module, names("context_length"), (int,))
    limit = min((one for one in declared if 1 < one.value < cap), key=lambda one: one.value, default=None)
    if limit:
        return limit.value, by_declaration(f"its context limit, {limit.path}")
    return cap, by_user("the cap; raise it with --set length=N")


def find_lengths(model: Decode, anchor: DecoderCase) -> None:
    def refuses(length: int) -> Reason | None:
        return obstacle(model, anchor.but(length=length))

    longest, why = ceiling(model)
    longest = max(longest, anchor.length)
    pinned = [int(length) for length in model.options.listed("sizes.length") if length.isdecimal()]
    ladder = {length for length in (*LENGTHS, *pinned, anchor.length, longest) if 1 < length <= longest}
    outcomes = {length: refuses(length) for length in sorted(ladder)}
    if any(outcomes.values()):
        more = sorted({*ROUND_LENGTHS, *own_lengths(model.module)} - ladder)
        outcomes |= {length: refuses(length) for length in more if length < longest}
    end = max(length for length, reason in outcomes.items() if reason is None)
    if end < longest:
        end = longest_taken(end, min(length for length in outcomes if length > end), refuses)
        outcomes |= {end: None, end + 1: refuses(end + 1)}
        why = by_fit("the longest that it takes")
    taken = sorted(length for length, reason in outcomes.items() if reason is None)
    if any(reason for length, reason in outcomes.items() if length < end):
        model.lengths = tuple(taken)
        model.caveats.append("it takes only some lengths")
    else:
        single = refuses(1)  # an accident here is for the laws to report
        model.lengths = range(2 if single and single.source is not Source.ACCIDENT else 1, end + 1)
    model.limits.restrict("length", taken, why)
    restrict_sizes(model, "length", outcomes)
    model.notes.append(f"audited up to {end} tokens, which is {why}")
    account_for(model, outcomes, taken)


def account_for(model: Decode, outcomes: Outcomes, taken: list[int]) -> None:
    """What it does not refuse itself is a limit only where a table or a number of its own ends."""
    accidents = {n: why for n, why in sorted(outcomes.items()) if why and why.source is not Source.REFUSAL}
    shortest, end, own = taken[0], taken[-1], own_lengths(model.module)
    unexplained = [length for length in accidents if length < shortest and shortest not in own]
    unexplained += [length for length in accidents if shortest < length < end]
    is_short = end + SPARE_ROWS < (promised := promised_length(model.module))
    if end + 1 in accidents and (is_short or own.isdisjoint(range(end, end + SPARE_ROWS + 1))):
        unexplained.append(end + 1)
    if unexplained:
        reason = accidents[length := unexplained[0]]
        why = "for which no table or attribute of its own accounts"
        why = f"though it declares a context of {promised}" if is_short and length > end else why
        text = f"on {length} tokens, {why}, it {reason.text}"
        model.limits.refuse("other_lengths", because=replace(reason, text=text))
        model.offers.append(Offer("the rest of its lengths", "other_lengths", "decoder.causality"))


def find_batches(model: Decode, anchor: DecoderCase) -> None:
    """Some models are written for one sequence and do not say so. One that breaks on one fails the laws."""
    model.offers.append(Offer("a batch of several", "batches", "decoder.batch"))
    outcomes = {batch: refusal(model, anchor.but(batch=batch)) for batch in (2, 3)}
    if all(outcomes.values()) and (reason := nearest(filter(None, outcomes.values()))):
        model.limits.refuse("batches", because=reason)
    else:
        restrict_sizes(model, "batch", {1: None, **outcomes})
