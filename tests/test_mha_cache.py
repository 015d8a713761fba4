"""What the gallery does not show of a module's cache: its limits, and what stays inconclusive."""

import pytest
import torch

from attnspec import audit
from attnspec.core.reasons import Source
from gallery.mha import caches
from gallery.mha.caches import Cached, changed
from gallery.mha.probing import with_forward
from support import bound, check_clause


def refuses_chunks(module, queries, keys):
    assert queries in (1, keys), "one token at a time"
    return Cached.rule(module, queries, keys)


def causal_without_a_past(module, queries, keys):
    return Cached.rule(module, queries, keys) | (queries < keys)


def sees_everything(module, queries, keys):
    return torch.tensor(True)


def test_single_steps_alone_are_a_limit_only_if_it_refuses_chunks():
    subject = bound(changed(Cached, rule=refuses_chunks))
    assert subject.limit_on("chunks").because.source is Source.REFUSAL
    assert subject.limits.allow("cache", "prefill", "cached_batches")
    assert check_clause(changed(Cached, rule=causal_without_a_past), "mha.cache").status == "fail"


def test_a_mask_that_takes_only_padding_leaves_its_role_to_the_next():
    def forward(m, x, mask=None, attn_mask=None):
        keep = torch.ones(len(x), 1, x.size(1), x.size(1), dtype=torch.bool)
        keep = keep if mask is None else keep & mask.view(len(x), 1, 1, x.size(1))
        return m.attend(x, keep=keep if attn_mask is None else keep & attn_mask)

    roles = bound(with_forward(forward)).roles
    assert (roles["padding"], roles["mask"]) == ("mask", "attn_mask")


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "status"), [({}, "pass"), ({"kept": lambda _, __, new: new}, "fail")])
def test_without_a_causal_rule_the_last_token_of_each_part_is_judged(steps, status):
    assert check_clause(changed(Cached, rule=sees_everything, **steps), "mha.cache").status == status


@pytest.mark.slow
def test_a_cache_that_cannot_be_started_is_inconclusive():
    def forward(m, x, cache=None):
        return m.attend(x if cache is None else cache.secret(x))

    report = audit(with_forward(forward), effort="quick")
    assert report.verdict == "inconclusive"
    assert "--set without=cache" in report["contract.offers"].detail


@pytest.mark.slow
def test_the_state_of_a_cache_reaches_no_other_law():
    subject = bound(block := caches.CachedBlock())
    assert subject.limits.allow("cache")
    assert all(module.attention.held is None for module in (*subject.copies.values(), block))


@pytest.mark.slow
def test_a_cache_of_a_second_sequence_is_not_held_against_it():
    def forward(m, x, context, cache=None):
        return m.attend(x, context if cache is None else cache.setdefault("context", context))

    assert bound(with_forward(forward)).limit_on("cache").because.source is Source.GAP


@pytest.mark.slow
def test_padding_may_be_that_of_the_queries_beside_a_mask_for_the_context():
    def forward(m, x, context=None, padding_mask=None, context_mask=None):
        assert context is None or context.shape == x.shape
        hidden = padding_mask if context is None else context_mask
        return m.attend(x, context, keep=None if hidden is None else ~hidden.view(len(x), 1, 1, -1))

    assert audit(with_forward(forward), effort="quick").verdict == "conforms"
