"""Which fatal probes count against a subject. Deaths are imitated here, so no process is started."""

import json

import pytest
from torch.nn.functional import scaled_dot_product_attention as attend

from attnspec.core.errors import AuditError
from attnspec.core.trial import monitor
from attnspec.impl.decoder import Decoder
from attnspec.impl.multihead import FusedMultiHeadAttention
from attnspec.impl.siglip import SigLIPLoss
from attnspec.run.journal import Journal
from support import bound


class Death(BaseException):
    pass


@pytest.fixture
def probed(tmp_path, monkeypatch):
    """Binds as often as workers would. Gives the subject, the fatal probes and those of them that count."""
    monkeypatch.setattr("faulthandler.dump_traceback_later", lambda *args, **kwargs: None)

    def probed(function, **options):
        fatal = []
        while True:
            token = monitor.set(journal := Journal(tmp_path / "journal", 60, fatal))
            try:
                subject = bound(function, **options)
                return subject, fatal, [fatal[number] for number in journal.crashes(subject)]
            except Death:
                entry = json.loads((tmp_path / "journal").read_text().partition("\n")[0])
                assert entry not in fatal
                fatal.append(entry)
            except AuditError:
                return None, fatal, fatal
            finally:
                monitor.reset(token)
                journal.file.close()

    return probed


def dying(when, function=attend):
    def attention(q, k, v):
        if when(q, k):
            raise Death
        return function(q, k, v)

    return attention


def tokens_first(q, k, v):
    return attend(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


def test_a_death_in_another_layout_of_the_same_case_is_a_refusal(probed):
    subject, fatal, crashes = probed(dying(lambda q, k: q.shape[2] != k.shape[2] == 7, tokens_first))
    assert subject.conventions["layout"] == "BLHD" and fatal and not crashes


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "least"), [("BHLD", 2), ("BLD", 16), ("LD", 32)])
def test_deaths_in_every_other_rank_are_refusals(probed, layout, least):
    subject, fatal, crashes = probed(dying(lambda q, k: q.ndim != len(layout)))
    assert subject.conventions["layout"] == layout and len(fatal) >= least and not crashes


def test_a_death_in_the_form_that_it_takes_counts(probed):
    subject, fatal, crashes = probed(
        dying(lambda q, k: q.shape[-1] == 24 or q.ndim == 2), dtypes=("float32",)
    )
    assert subject.conventions["layout"] == "BHLD" and len(fatal) > 1
    assert [entry["case"]["width"] for entry in crashes] == [24]


@pytest.mark.slow
def test_a_subject_that_always_dies_costs_few_workers(probed):
    subject, fatal, _ = probed(dying(lambda q, k: True), dtypes=("float32",))
    assert subject is None and len(fatal) == 12


@pytest.mark.slow
@pytest.mark.parametrize("build", [lambda: FusedMultiHeadAttention(12, 3), Decoder, SigLIPLoss])
def test_a_death_on_any_one_probe_counts_for_the_other_kinds_too(probed, build):
    seen, deadly = [], []

    def die_on_one_case(module, arguments):
        seen.append(monitor.get().entry.get("case"))
        if seen[-1] in deadly:
            raise Death

    module = build()
    module.register_forward_pre_hook(die_on_one_case)
    probed(module)
    deadly.append(list({repr(case): case for case in seen}.values())[-1])
    _, fatal, crashes = probed(module)
    assert crashes == fatal != []
