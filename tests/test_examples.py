"""A real call teaches the audit what it cannot guess, and is never held against the subject."""

import copy
import subprocess
import sys
import textwrap
import tomllib

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import attnspec
from attnspec import AuditError
from attnspec.config import config_of
from attnspec.kinds.mha.cases import MhaCase
from attnspec.kinds.mha.layouts import squarest
from attnspec.loading.discovery import discover
from attnspec.loading.targets import load
from attnspec.report.model import merged
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from support import bound, run_cli

WIDTH = 12
BLACK_BOX = ("mha.visibility", "mha.batch_independence", "mha.determinism", "mha.equivariance", "mha.paths")


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def attend(self, x, mask=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.out(scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))

    def forward(self, x):
        return self.attend(x)


class Convolutional(nn.Module):
    def __init__(self, channels=WIDTH):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Conv2d(channels, channels, 1) for _ in range(4))

    def forward(self, x):
        _, channels, _, _ = x.shape
        q, k, v = (layer(x).flatten(2) for layer in (self.q, self.k, self.v))
        return self.out((v @ (q.mT @ k / channels**0.5).softmax(-1).mT).view(x.shape))


class SidesSwapped(Convolutional):
    def forward(self, x):
        return super().forward(x).mT.reshape(x.shape)


class ChannelsFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Conv1d(64, 192, 1), nn.Conv1d(64, 64, 1)

    def forward(self, x):
        q, k, v = self.qkv(x).mT.chunk(3, -1)
        return self.out(scaled_dot_product_attention(q, k, v).mT)


class ChannelsLast(Plain):
    def forward(self, x):
        batch, height, width, _ = x.shape
        return self.attend(x.flatten(1, 2)).view(batch, height, width, -1)


class Windows(Plain):
    window_size = 2

    def forward(self, x):
        batch, height, width, _ = x.shape
        cells = x.view(batch, height // 2, 2, width // 2, 2, WIDTH).transpose(2, 3)
        return self.attend(cells.reshape(-1, 4, WIDTH)).view(cells.shape).transpose(2, 3).reshape(x.shape)


class FlatWindows(Windows):
    def forward(self, x):
        return super().forward(x.view(len(x), 4, 6, WIDTH)).flatten(1, 2)


class WindowsAcrossSamples(Windows):
    def forward(self, x):
        return super().forward(x).roll(1, 0)


class ShrinksItsWindow(Plain):
    def __init__(self):
        super().__init__()
        self.side, self.bias = 4, nn.Parameter(torch.zeros(4, 4))

    def forward(self, x):
        self.side = min(self.side, x.shape[2])
        return self.attend(x.reshape(-1, self.side, WIDTH), self.bias).view(x.shape)


class Rows(Plain):
    def forward(self, x, size):
        return self.attend(x.reshape(len(x) * size[0], size[1], WIDTH)).view(x.shape)


class OneWindow(Plain):
    window_size = 3

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2, 9, 9))

    def forward(self, x):
        return self.attend(x, self.bias)


class Conditioned(Plain):
    def __init__(self):
        super().__init__()
        self.time = nn.Linear(10, WIDTH)

    def forward(self, step, x, table, *, gain):
        step.mul_(2)
        return gain * self.attend(x + self.time(step)[:, None] + table)


class Joint(Plain):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, context, table):
        both = self.attend(torch.cat([x, context], 1) + table)
        return both[:, : x.shape[1]], self.other(both[:, x.shape[1] :])


class Pool(Plain):
    def forward(self, x, key_padding_mask=None):
        mask = None if key_padding_mask is None else ~key_padding_mask[:, None, None]
        return self.attend(x, mask)[:, 0]


class PoolOfPadding(Pool):
    def forward(self, x, key_padding_mask=None):
        return super().forward(x)


class NeedsItsMask(Plain):
    def forward(self, x, mask):
        return self.attend(x, mask[:, None, None])


class Deaf(Plain):
    def forward(self, x, height, width):
        return self.attend(x.reshape(len(x) * height * width, 1, WIDTH)).view(x.shape)


class Styled(nn.Module):
    def __init__(self, causal=True):
        super().__init__()
        self.table, self.style, self.head = nn.Embedding(9, WIDTH), nn.Linear(5, WIDTH), nn.Linear(WIDTH, 9)
        self.layer, self.ahead = Plain(), 0 if causal else 1

    def forward(self, x, style, kinds):
        x = self.table(x) + self.style(style)[:, None] + self.table(kinds)
        return self.head(self.layer.attend(x, torch.ones(x.shape[1], x.shape[1]).tril(self.ahead) > 0))


def statuses(subject, clauses=BLACK_BOX):
    with like_a_worker():
        laws = [law for law in discover() if law.clause in clauses]
        return {c: merged([check(law, subject) for law in laws if law.clause == c]).status for c in clauses}


def quickly(module, example=None, **options):
    return bound(module, example=example, effort="quick", **options)


def conditioned():
    """The step's embedding is as wide as the sequence is long, by chance."""
    return (randn(2, 10), randn(2, 10, WIDTH), randn(10, WIDTH)), {"gain": 0.5}


def padded():
    return randn(2, 8, WIDTH), torch.arange(8) < torch.tensor([[8], [3]])


@pytest.mark.parametrize(
    ("module", "layout", "shape"),
    [
        (Convolutional, "channels_first", (2, WIDTH, 2, 4)),
        (ChannelsFirst, "channels_first", (2, 64, 8)),
        (ChannelsLast, "batch_first", (2, 2, 4, WIDTH)),
    ],
)
def test_images_and_channels_first_need_no_example(module, layout, shape):
    subject = quickly(module())
    assert subject.conventions["layout"] == layout
    assert "length" not in subject.limits.sizes
    assert (
        subject.caller.spelling.shape.laid_out(subject.scene(MhaCase(batch=2, length=8)).x, layout).shape
        == shape
    )
    assert statuses(subject, ["mha.output"]) == {"mha.output": "pass"}


@pytest.mark.slow
def test_a_grid_whose_sides_are_swapped_is_caught():
    finding = attnspec.audit(SidesSwapped(), effort="quick")["mha.equivariance"]
    assert finding.status == "fail"
    assert "land on other tokens" in finding.diagnosis


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "example"),
    [
        (Windows, None),
        (Windows, randn(1, 4, 4, WIDTH)),
        (ShrinksItsWindow, randn(2, 8, 8, WIDTH)),
        (FlatWindows, randn(3, 24, WIDTH)),
        (Rows, [randn(2, 12, WIDTH), (3, 4)]),
        (OneWindow, {"x": randn(8, 9, WIDTH)}),
        (Conditioned, conditioned),
        (Joint, (randn(2, 12, WIDTH), randn(2, 5, WIDTH), randn(17, WIDTH))),
        (NeedsItsMask, padded),
        (Pool, randn(2, 6, WIDTH)),
        (ChannelsFirst, randn(2, 64, 64)),
        (Convolutional, randn(1, WIDTH, WIDTH, WIDTH)),
    ],
)
def test_a_right_module_raises_no_alarm(module, example):
    report = attnspec.audit(module(), example=example)
    assert [(c.clause, c.detail) for c in report.checks if c.status in ("fail", "hazard") or c.errored] == []
    for clause in ("mha.visibility", "mha.batch_independence", "mha.determinism", "mha.backward"):
        assert report[clause].status == "pass"


@pytest.mark.parametrize(
    ("module", "example", "clause"),
    [
        (WindowsAcrossSamples, randn(2, 4, 4, WIDTH), "mha.batch_independence"),
        (Deaf, (randn(2, 6, WIDTH), 2, 3), "mha.visibility"),
        (PoolOfPadding, randn(2, 6, WIDTH), "mha.padding"),
    ],
)
def test_a_fault_still_shows(module, example, clause):
    assert statuses(quickly(module(), example), [clause]) == {clause: "fail"}


def test_sizes_in_other_arguments_follow_the_tokens():
    subject = quickly(Conditioned(), conditioned)
    case = MhaCase(batch=3, length=17)
    given = subject.caller.arguments(subject.scene(case), subject.conventions, 0, subject.example)
    assert (given["step"].shape, given["table"].shape, given["gain"]) == ((3, 10), (17, WIDTH), 0.5)
    assert subject.limits.sizes == {}


def test_a_table_of_cosines_is_cut_but_never_repeated():
    (step, x, table), keywords = conditioned()
    assert max(quickly(Conditioned(), ((step, x, table.cos()), keywords)).limits.sizes["length"]) == 10


def test_integers_follow_the_sides_of_a_grid():
    subject = quickly(Rows(), (randn(2, 16, WIDTH), [4, 4]))
    given = subject.caller.arguments(
        subject.scene(MhaCase(length=70)), subject.conventions, 0, subject.example
    )
    assert given["size"] == [7, 10]


def test_a_size_that_breaks_by_accident_is_a_limit():
    subject = quickly(Windows(), randn(2, 4, 4, WIDTH))
    assert {4, 8, 16, 64} <= set(subject.limits.sizes["length"])
    assert all(side % 2 == 0 for grid in subject.caller.spelling.shape.grids.values() for side in grid)
    assert statuses(subject, ["contract.offers"]) == {"contract.offers": "pass"}


def test_a_big_example_is_never_run_whole():
    module, sizes = ChannelsLast(), set()
    module.register_forward_pre_hook(lambda _, args: sizes.add(args[0].shape[:-1].numel()))
    quickly(module, torch.zeros(1, 1, 1, WIDTH).expand(64, 512, 512, WIDTH))
    assert 0 < max(sizes) <= 1024


def test_a_sequence_first_example_is_told_by_how_it_mixes():
    class SequenceFirst(Plain):
        def forward(self, x):
            return self.attend(x.transpose(0, 1)).transpose(0, 1)

    assert quickly(SequenceFirst(), randn(7, 2, WIDTH)).conventions["layout"] == "sequence_first"


def test_arguments_of_known_role_become_the_audits_own():
    x, memory = randn(2, 4, WIDTH), randn(2, 9, WIDTH)
    example = (x, memory, memory), {"key_padding_mask": torch.zeros(2, 9, dtype=torch.bool)}
    subject = quickly(nn.MultiheadAttention(WIDTH, 2, batch_first=True), example)
    assert subject.caller.spelling.kept.names == []
    assert subject.limits.allow("context", "other_length", "padding")


def test_a_forward_with_no_named_parameters_gets_its_arguments_by_position():
    class Wrapper(Rows):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    subject = quickly(Wrapper(), (randn(2, 12, WIDTH), (3, 4)))
    assert statuses(subject, ["mha.determinism"]) == {"mha.determinism": "pass"}


def test_options_that_are_refused_together_are_found_in_any_dtype():
    class OneOrTheOther(Plain):
        def forward(self, x, mask=None, is_causal=False):
            assert mask is None or not is_causal
            return self.attend(x, torch.ones(x.shape[1], x.shape[1]).tril() > 0 if is_causal else mask)

    assert not quickly(OneOrTheOther(), dtypes=("bfloat16",)).limits.allow("mask", "causal")


def test_the_example_is_left_as_it_was():
    example = conditioned()
    before = copy.deepcopy(example)
    statuses(quickly(Conditioned(), example), ["mha.backward"])
    torch.testing.assert_close(example, before, rtol=0, atol=0)


@pytest.mark.slow
def test_a_pooling_module_conforms_without_the_clauses_for_rows():
    report = attnspec.assert_conforms(Pool(), example=randn(2, 6, WIDTH), effort="quick")
    assert (report["mha.padding"].status, report["mha.equivariance"].status) == ("pass", "unsupported")


@pytest.mark.slow
@pytest.mark.parametrize(("causal", "status"), [(True, "pass"), (False, "fail")])
def test_an_example_gives_a_decoder_its_other_arguments(causal, status):
    example = torch.ones(2, 7, dtype=torch.long), randn(2, 5), torch.arange(14).view(2, 7) % 2
    report = attnspec.audit(Styled(causal), example=example, effort="quick", settings={"length": 33})
    assert (report.kind, report["decoder.causality"].status) == ("decoder", status)


@pytest.mark.parametrize(
    ("example", "words"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (3, "of type int"),
        ((randn(2, 6, WIDTH),), "missing a required argument: 'size'"),
        ((randn(2, 6, WIDTH), (2, 3), 1), "too many positional"),
        ((randn(2, 6, WIDTH), (2, 2)), "the module raises RuntimeError"),
        ((randn(0, 6, WIDTH), (2, 3)), "is empty"),
        (([1.0], (2, 3)), "floating-point tensor"),
        ((randn(2, 6, WIDTH), (side for side in (2, 3))), "cannot be copied"),
        ("no target", "is not a target"),
    ],
)
def test_a_bad_example_is_named(example, words):
    with pytest.raises(AuditError, match=words):
        attnspec.audit(Rows(), example=example)


def test_a_function_refuses_an_example():
    with pytest.raises(AuditError, match="is for modules and decoders"):
        attnspec.audit(scaled_dot_product_attention, example=randn(1, 1, 2, 2))


def test_a_target_needs_a_target_as_its_example():
    with pytest.raises(AuditError, match="must be a target too"):
        attnspec.audit("torch.nn:MultiheadAttention(4, 2)", example=randn(1, 2, 4))


def test_live_keywords_replace_the_example_in_pyproject(tmp_path):
    [entry] = config_of({"example": "a.py:inputs", "targets": ["a.py:Model"]}, tmp_path).targets
    assert entry.options["example"] == f"{tmp_path.resolve() / 'a.py'}:inputs"
    assert entry.but({"example": {"x": 1}}).options["example"] == {"x": 1}


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_grid_holds_its_cells(rank):
    assert all(torch.Size(squarest(cells, rank)).numel() == cells for cells in range(1, 300))


SOURCE = """
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self, width, heads):
            super().__init__()
            self.attention = nn.MultiheadAttention(width, heads, batch_first=True)

        def forward(self, x, height, width, shift):
            x = x.view(len(x), height, width, -1).flatten(1, 2) + shift[:, None]
            return self.attention(x, x, x)[0] + x.mean(0)

    class Other(nn.MultiheadAttention):
        def __init__(self):
            super().__init__(6, 2)

    width = 8

    def get_inputs():
        return [torch.randn(4, 6, width), 2, 3, torch.randn(4, width)]

    def get_init_inputs():
        return [width, 2]
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "problem.py").write_text(textwrap.dedent(SOURCE))
    return tmp_path


def test_get_inputs_and_get_init_inputs_are_found(project):
    subject = quickly(load(f"{project / 'problem.py'}:Model"))
    assert subject.caller.spelling.kept.names == ["height", "width", "shift"]


def test_a_get_inputs_that_is_meant_for_something_else_is_passed_over(project):
    subject = quickly(load(f"{project / 'problem.py'}:Other"))
    assert subject.formula
    assert any("get_inputs() beside it was not used" in note for note in subject.notes)


@pytest.mark.slow
def test_a_reproducer_holds_the_examples_arguments(project):
    ran = run_cli("audit", "problem.py:Model", "--effort=quick", "--jobs=1", "--repro=out", cwd=project)
    assert ran.returncode == 1, ran.stdout + ran.stderr
    script = [sys.executable, project / "out" / "repro_mha_batch_independence.py"]
    assert subprocess.run(script, capture_output=True, timeout=120).returncode == 1
    (project / "problem.py").write_text(textwrap.dedent(SOURCE).replace(" + x.mean(0)", ""))
    assert subprocess.run(script, capture_output=True, timeout=120).returncode == 0


@pytest.mark.slow
def test_a_printed_contract_holds_with_its_example(project):
    (project / "problem.py").write_text(textwrap.dedent(SOURCE).replace("get_inputs", "inputs"))
    printed = run_cli("contract", "problem.py:Model", "--example", "problem.py:inputs", cwd=project).stdout
    assert tomllib.loads(printed)["tool"]["attnspec"]["targets"][0]["example"] == "problem.py:inputs"
    (project / "pyproject.toml").write_text(printed)
    (project / "test_it.py").write_text("import attnspec\ntest_it = attnspec.suite(effort='quick')\n")
    command = [sys.executable, "-m", "pytest", "-q", "-k", "kept or batch_independence"]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=project, timeout=120)
    assert "1 failed, 1 passed" in ran.stdout, ran.stdout
    assert "mha.batch_independence] -" in ran.stdout or "mha.batch_independence]\n" in ran.stdout
