"""Code loads as people keep it, and only what the target needs of it runs."""

import json
import os
import subprocess
import sys
from inspect import getsource
from pathlib import Path
from textwrap import dedent

import pytest
import torch

from attnspec.core.errors import AuditError
from attnspec.core.options import Options
from attnspec.impl.attention import attention
from attnspec.infer.signatures import REQUIRED, parameters_of
from attnspec.loading.adapters import applied
from attnspec.loading.discovery import discover
from attnspec.loading.scripts import NAMED
from attnspec.loading.targets import load, notes_on_loading
from attnspec.repro import with_reproducers
from attnspec.run.bind import build
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from support import bound, check_clause


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("os.environ", {**os.environ})
    yield
    NAMED.clear()


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(dedent(text).lstrip("\n"))


def notebook(*cells):
    code = [{"cell_type": "code", "source": dedent(cell).splitlines(keepends=True)} for cell in cells]
    cells = [{"cell_type": "markdown", "source": "# Lesson"}, *code]
    Path("lesson.ipynb").write_text(json.dumps({"cells": cells}), encoding="utf-8-sig")


def uses(imports):
    return f"{imports}\ndef f(): return X"


LAYOUTS = {
    "pkg/layer.py": {"pkg/__init__.py": "from .layer import f", "pkg/layer.py": uses("from .c import X")},
    "pkg/shadowed.py": {
        "pkg/__init__.py": "from .shadowed import f as shadowed\nfrom .heavy import big",
        "pkg/heavy.py": "import not_installed_anywhere",
        "pkg/shadowed.py": uses("from . import c\nX = c.X"),
    },
    "pkg/bare.py": {"pkg/bare.py": uses("from .c import X")},
    "pkg/my-ops.v2/up.py": {"pkg/my-ops.v2/up.py": uses("from ..c import X")},
    "pkg/ops/far.py": {"pkg/ops/far.py": uses("from .b import X"), "pkg/ops/b.py": "from ..c import X"},
    "pkg/json/name.py": {"pkg/json/name.py": uses("from .b import X"), "pkg/json/b.py": "X = 7"},
    "repo/a/b/root.py": {"repo/a/b/root.py": uses("from lib.c import X"), "repo/lib/c.py": "X = 7"},
    "repo/demo/src.py": {"repo/demo/src.py": uses("from lib.c import X"), "repo/src/lib/c.py": "X = 7"},
    "pkg/circle.py": {
        "pkg/circle.py": uses("Y = int('7')\nfrom .b import X"),
        "pkg/b.py": "from .circle import Y as X",
    },
}


@pytest.mark.parametrize("file", LAYOUTS)
def test_a_file_finds_its_imports(file):
    write({"pkg/c.py": "X = 7"} | LAYOUTS[file])
    assert load(f"{file}:f")() == 7


# Each leaves `f()` at 7, but only if the right statements run.
DEPENDENCIES = {
    "rebinding": "x = int('3')\ny = x + 4\nx = int('9')\ndef f(): return y",
    "late constant": "def f(): return x\nx = int('1')\nx += int('6')",
    "attribute": "class C: x = 1\nc = C()\ndef f(): return c.x\nc.x = int('7')",
    "method": "class C: pass\ndef g(self): return N\nN = int('7')\nC.g = g\ndef f(): return C().g()",
    "setattr": "class C: x = 1\nsetattr(C, 'x', 7)\ndef f(): return C.x",
    "alias": "d = dict(a=dict(x=1))\ninner = d['a']\ninner.update(x=7)\ndef f(): return d['a']['x']",
    "loop": "ds = [dict(x=1)]\nfor i, d in enumerate(ds):\n  d['x'] = 7\ndef f(): return ds[0]['x']",
    "captured": "import functools\nd = dict(x=1)\nf = functools.partial(d.get, 'x')\nd['x'] = int('7')",
    "helper": "d = dict(x=1)\ndef tweak(it): it['x'] = 7\ntweak(d)\ndef f(): return d['x']",
    "global": "x = 1\ndef go():\n  global x\n  x = 7\ndef outer(): go()\nouter()\ndef f(): return x",
    "registry": "R = dict()\ndef entry(n):\n  def add(g):\n    R[n] = g\n  return add\nN = int('7')\n"
    "@entry('a')\ndef g(): return N\ndef f(): return R['a']()",
    "subclass": "R = list()\nclass B:\n  def __init_subclass__(cls): R.append(cls)\nN = int('7')\n"
    "class C(B):\n  def g(): return N\ndef f(): return R[0].g()",
    "environment": "import os\nos.environ.setdefault('SEVEN', '7')\ndef f(): return int(os.getenv('SEVEN'))",
    "path": "import sys\nsys.path.append('far')\nfrom away import X\ndef f(): return X",
    "patch": "import sibling\nfrom sibling import f\nsibling.X = int('7')",
    "patcher": "import sibling\nfrom sibling import f\nsibling.seven()",
    "fallback": "try:\n  from nowhere import X\nexcept ImportError:\n  X = int('7')\ndef f(): return X",
    "star": "from math import *\nX = floor(7.5)\ndef f(): return X",
    "by name": "X = int('7')\ndef f(): return globals()['X']",
    "exec": "X = 1\nexec('X = 7')\ndef f(): return X",
    "parser": "import argparse\np = argparse.ArgumentParser()\np.add_argument('--x', default=7)\n"
    "args = p.parse_args()\ndef f(): return args.x",
    "beside a save": "import torch\nd = dict(x=1)\nif d:\n  d['x'] = 7\n  torch.save(d, 'ran')\n"
    "def f(): return d['x']",
    "library": "import torch\nlib = torch.library.Library('sliced', 'FRAGMENT')\nlib.define('n() -> int')\n"
    "N = int('7')\nlib.impl('n', lambda: N, 'CompositeExplicitAutograd')\n"
    "def f(): return torch.ops.sliced.n()",
    "in place": "import torch\nw = torch.ones(())\nwith torch.no_grad():\n  w.mul_(7)\ndef f(): return w",
    "weights": "import torch\nm = torch.nn.Linear(1, 1, bias=False)\n"
    "_ = m.load_state_dict({'weight': torch.ones(1, 1)})\n"
    "for p in m.parameters():\n  torch.nn.init.constant_(p, 7 * p.item())\ndef f(): return m.weight.item()",
}


@pytest.mark.parametrize("name", DEPENDENCIES)
def test_what_the_target_depends_on_runs_and_the_rest_does_not(name):
    sibling = "X = 1\ndef f(): return X\ndef seven():\n  global X\n  X = 7"
    script = DEPENDENCIES[name] + "\nopen('ran', 'w').close()"
    write({"script.py": script, "sibling.py": sibling, "far/away.py": "X = 7"})
    assert load("script.py:f")() == 7
    assert not Path("ran").exists()


TRAINING = """
    import torch

    WIDTH = int("2")
    model = torch.nn.Linear(WIDTH, 1)
    torch.nn.init.ones_(model.weight)

    def fit(model):
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            model.weight.data -= 1
        return model

    for step in range(3):
        model(torch.ones(2)).sum().backward()
        model.weight.data -= model.weight.grad
    fit(model)
    model = fit(model)
    torch.save(model.state_dict(), "ran")
"""


@pytest.mark.parametrize(
    "target", ["lesson.py:model", "lesson:model", "named.py:model", "dotted.py:model", "starred.py:model"]
)
def test_a_training_loop_does_not_run_and_is_reported(target):
    write({"lesson.py": TRAINING, "named.py": "from lesson import model"})
    write({"dotted.py": "import lesson\nmodel = lesson.model", "starred.py": "from lesson import *\nmodel"})
    model = load(target)
    assert model.weight.tolist() == [[1, 1]] and not Path("ran").exists()
    assert notes_on_loading(model) == ["Skipped in lesson.py: lines 13-18."]


def test_training_is_known_when_it_is_written_in_another_file():
    engine = "def go(net):\n  net.loss.backward()\nclass Net:\n  def improve(self): go(self)"
    write({"engine.py": engine, "s.py": "from engine import Net, go\nnet = Net()\ngo(net)\nnet.improve()"})
    assert notes_on_loading(load("s.py:net")) == ["Skipped in s.py: lines 3-4."]


def test_a_second_target_of_one_file_gets_what_it_needs():
    write({"two.py": "x = int('1')\na = str(x)\nb = str(-x)\nx = int('2')\ndef f(): return a, x"})
    first = load("two.py:f")
    assert load("two.py:b") == "-1" and first() == ("1", 2)


def test_a_value_that_skipped_training_would_set_is_named():
    write({"s.py": "t = 1\nfor loss in []:\n  loss.backward()\n  t = 2\ndef f(): return t"})
    assert "The target reads t, which the skipped line 2 would have set." in notes_on_loading(load("s.py:f"))


def test_a_target_that_only_training_makes_is_refused():
    write({"s.py": "def make():\n  loss.backward()\nmodel = make()"})
    with pytest.raises(AuditError, match=r"line 3 of s\.py, which trains"):
        load("s.py:model")


def test_a_notebook_gives_the_last_definition_and_its_source():
    notebook(
        "!pip install 'torch\n%matplotlib inline\nimport not_installed_anywhere\nimport os",
        "def f(): return 0",
        "%%bash\ntouch ran",
        "files = !ls\nos.path?\nif files:\n    !touch ran \\\n  now",
        "def unfinished(:",
        "%%time\n%env SEVEN=7\n%time X = int(os.environ['SEVEN'])\nX = (X\n% 8)",
        "def f():\n    return X\n",
        "f() / 0",
    )
    f = load("lesson.ipynb:f")
    assert f() == 7 and getsource(f) == "def f():\n    return X\n" and not Path("ran").exists()
    assert "cells 2, 4-6, 9" in notes_on_loading(f)[0]


@pytest.mark.parametrize("cell", ["\nf = 1 / 0", "\ndef f(:", "\nf = !ls"])
def test_an_error_in_a_notebook_names_its_cell_and_line(cell):
    notebook("def f(): pass", cell)
    with pytest.raises(AuditError, match="cell 3, line 2"):
        load("lesson.ipynb:f")


def test_a_call_may_name_torch():
    write({"s.py": "def f(dtype, layer): return dtype, layer"})
    assert load("s.py:f(torch.float64, layer=torch.nn.GELU)") == (torch.float64, torch.nn.GELU)


CALLABLES = """
    import torch
    from torch import Tensor, nn

    def plain(q: Tensor, k: Tensor, v: Tensor, flip: bool = False, causal: bool = False) -> Tensor:
        return (q @ k.mT * q.size(-1) ** -0.5).softmax(-1) @ v

    class Old(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, flip=False, causal=False):
            return plain(q, k, v)

    class New(torch.autograd.Function):
        forward = staticmethod(plain)

        @staticmethod
        def setup_context(ctx, inputs, output): ...

    class Layer(nn.Module):
        def forward(self, q, k, v, flip: bool = False, causal: bool = False):
            return plain(q, k, v)

    class Keywords(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

        def forward(self, *, x, causal=False):
            return self.out(plain(*self.qkv(x).chunk(3, -1)))

    scripted, scripted_layer = torch.jit.script(plain), torch.jit.script(Layer())
    op = torch.library.custom_op("loading::op", plain, mutates_args=())
    open("ran", "w").close()
"""
OPERATORS = [  # the first call of one imports the compiler
    pytest.param(name, marks=pytest.mark.slow)
    for name in ("op", "torch.ops.loading.op", "torch.ops.loading.op.default")
]


@pytest.mark.parametrize("name", ["Old", "Old.apply", "New", "scripted", "scripted_layer", *OPERATORS])
def test_an_unusual_callable_has_its_real_signature(name):
    notebook(CALLABLES)
    function = build(load(f"lesson.ipynb:{name}"), Options()).thing
    assert parameters_of(function) == dict.fromkeys("qkv", REQUIRED) | {"flip": False, "causal": False}
    x = torch.eye(2)
    assert function(x, x, x, causal=True).allclose(attention(x[None, None], x[None, None], x[None, None]))


def test_an_autograd_function_is_given_no_more_arguments_than_it_needs():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, tile=64):
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    x = torch.ones((), requires_grad=True)
    applied(Twice)(x=x).backward()
    assert x.grad == 2


def test_an_optional_module_parameter_is_left_alone():
    given = []

    def like_flax(query, key, value, module=None):
        given.append(module)
        return attention(query, key, value)

    assert check_clause(like_flax, "attention.output", effort="quick").status == "pass"
    assert all(module is None for module in given)


@pytest.mark.slow
def test_a_decoder_may_take_only_keywords():
    class Bigram(torch.nn.Embedding):
        def forward(self, *, input_ids):
            return super().forward(input_ids)

    assert check_clause(Bigram(11, 11), "decoder.causality", effort="quick").status == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "clause"),
    [
        ("lesson.ipynb:scripted", "attention.causality"),
        ("my-ops/kinds.py:Old", "attention.causality"),
        ("my-ops/kinds.py:torch.ops.loading.op", "attention.causality"),
        ("user.py:Keywords", "mha.causality"),
    ],
)
def test_a_reproducer_loads_the_target_and_skips_the_same(target, clause):
    notebook(CALLABLES)
    write({"my-ops/kinds.py": CALLABLES, "user.py": "from kinds import Keywords"})
    write({"kinds.py": dedent(CALLABLES) + "torch.save(1, 'ran')"})
    subject = bound(load(target), reproduce=target, effort="quick")
    laws = [law for law in discover() if law.clause == clause]
    with like_a_worker():
        failure = next(found for law in laws if (found := check(law, subject)).status == "fail")
        [failure] = with_reproducers([failure], laws, subject)
    assert failure.reproducer, failure.counterexample["no_reproducer"]
    assert "import attnspec" not in failure.reproducer and "from attnspec" not in failure.reproducer
    assert len(failure.reproducer) < 65_536
    ran = subprocess.run([sys.executable, "-"], input=failure.reproducer, capture_output=True, text=True)
    assert "FAIL: " in ran.stderr and not Path("ran").exists()


def test_a_library_in_a_folder_of_any_name_is_imported_whole():
    write(
        {
            "vendor/tool/__init__.py": "import argparse\nargparse.ArgumentParser().parse_known_args()\nX = 3",
            "vendor/tool-1.0.dist-info/RECORD": "tool/__init__.py,,\n",
            "layer.py": uses("import sys\nsys.path.append('vendor')\nfrom tool import X"),
        }
    )
    assert load("layer.py:f")() == 3
    assert type(sys.modules.pop("tool")) is type(sys)
