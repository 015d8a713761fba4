"""The exported vectors, and the judge of a port's results."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file

from attnspec.vectors import export as exporting
from attnspec.vectors.catalogue import recipes
from attnspec.vectors.check import check
from attnspec.vectors.manifest import read_manifest
from attnspec.vectors.selection import FEATURES, PLAIN
from support import run_here

# Both were written by the first release of the format. Add lines to the ledger, but change neither.
SAMPLE, LEDGER = Path(__file__).parent / "vectors/sample", Path(__file__).parent / "vectors/ledger.txt"
C_SOURCE = Path(__file__).parents[1] / "examples/c/attention.c"
CAUSAL, BFLOAT = "attention-trace-causal-float32", "attention-trace-retrieval-bfloat16"
EMPTY, GRADIENTS = "attention-empty-rows-bool-float32", "attention-trace-gradients-float32"
LOSS = "siglip-trace-single-log-raw-float32"


def vectors(*arguments):
    return run_here("vectors", *arguments)


def refusal(*arguments):
    ran = vectors(*arguments)
    assert (ran.returncode, ran.stdout) == (2, "")
    return ran.stderr


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def attention_by_the_readme(x, scale, softcap, causal, window, offsets):
    q, group = x["q"], x["q"].shape[1] // x["k"].shape[1]
    k, v = (x[name].repeat_interleave(group, 1) for name in "kv")
    scores = (q.shape[3] ** -0.5 if scale is None else scale) * (q @ k.mT)
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + x.get("bias", 0)
    key = torch.arange(k.shape[2])
    ahead = key - torch.arange(q.shape[2])[:, None] - torch.tensor(offsets).view(-1, 1, 1, 1)
    left, right = (torch.inf if side is None else side for side in window or (None, None))
    visible = (
        (ahead >= -left) & (ahead <= (0 if causal else right)) & x.get("mask", True) & (scores > -torch.inf)
    )
    if "padding" in x:
        visible = visible & x["padding"][:, None, None]
    if "key_lengths" in x:
        visible = visible & (key < x["key_lengths"].view(-1, 1, 1, 1))
    scores = scores.masked_fill(~visible, -torch.inf)
    sinks = x.get("sinks", torch.tensor([-torch.inf])).view(-1, 1, 1).expand(*q.shape[:3], 1)
    everything = torch.cat([scores, sinks], -1)
    weights = everything.softmax(-1)[..., :-1].nan_to_num()
    return {"output": weights @ v, "weights": weights, "lse": everything.logsumexp(-1)}


def siglip_by_the_readme(given, normalise, log_temperature):
    x, y = (
        given[name] / given[name].norm(dim=1, keepdim=True) if normalise else given[name] for name in "xy"
    )
    t = given["temperature"].exp() if log_temperature else given["temperature"]
    margins = (2 * torch.eye(len(x)) - 1) * (t * x @ y.T + given["bias"])
    return {"loss": -torch.nn.functional.logsigmoid(margins).sum() / len(x)}


def run_port(folder, results):
    """A port that knows only what the folder says."""
    results.mkdir()
    for case in json.loads((folder / "manifest.json").read_text())["cases"]:
        stored = load_file(folder / case["file"])
        x = {name: stored[name] for name in case["inputs"]}
        x |= {name: t.double().requires_grad_() for name, t in x.items() if t.is_floating_point()}
        port = attention_by_the_readme if case["kind"] == "attention" else siglip_by_the_readme
        found = port(x, **case["options"])
        if "backward" in case["features"]:
            (found["loss"] if "loss" in found else (found["output"] * x["upstream"]).sum()).backward()
            found |= {f"d{name}": t.grad for name, t in x.items()}
        wanted = {name: found[name].detach().contiguous() for name in case["results"]}
        save_file(wanted, results / f"{case['id']}.safetensors")
    return results


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everything")
    assert vectors("export", folder).returncode == 0
    return read_manifest(folder)


@pytest.fixture
def few(monkeypatch):
    monkeypatch.setattr(exporting, "recipes", lambda: [r for r in recipes() if "-trace-" in r.id][:48:2])


@pytest.fixture
def results(tmp_path):
    return run_port(SAMPLE, tmp_path / "results")


def taken_out(results, case_id, name="output"):
    path = results / f"{case_id}.safetensors"
    tensor = load_file(path)[name].clone()
    path.unlink()
    return tensor


def test_the_export_is_small_and_uses_every_feature(everything):
    assert sum(map(len, contents(everything.folder).values())) < 20e6
    assert {feature for case in everything.cases for feature in case["features"]} == set(FEATURES)


def test_a_port_written_from_the_folder_alone_conforms(everything, tmp_path):
    report = check(everything, run_port(everything.folder, tmp_path / "results"), strict=True)
    assert report.verdict == "conforms", [c.detail for c in report.checks if c.detail]
    assert sum(c.cases for c in report.checks) == len(everything.cases)


def test_a_tiny_weight_keeps_the_error_of_its_score(everything):
    """The score is -45, so one rounding of it moves the weight by 45 roundoffs, and a long sum by more."""
    stored = load_file(everything.folder / "cases/attention-exact-score-128-float32.safetensors")
    weight, bound = (stored[f"{name}.output"][0, 0, 0, 0] for name in ("expected", "bound"))
    assert 45 * 128 < bound / weight / 2**-24 < 2 * 45 * 128


def fingerprint(manifest, case):
    """Moves with any input, option or shape, but hardly with the last bit of a random number."""
    stored = load_file(manifest.folder / case["file"])
    form = json.dumps([case["options"], case["inputs"], sorted(case["results"])], sort_keys=True)
    parts = [torch.tensor(list(form.encode())), *(stored[name].flatten() for name in sorted(case["inputs"]))]
    squashed = [part.double().clamp(-1e30, 1e30).asinh() for part in parts]
    return sum(float(part @ torch.arange(1, len(part) + 1).double().square().sin()) for part in squashed)


def test_an_id_keeps_its_meaning(everything):
    ledger = dict(line.split() for line in LEDGER.read_text().splitlines())
    now = {case["id"]: fingerprint(everything, case) for case in everything.cases}
    assert not [f"{name} {now[name]:.3f}" for name in now if name not in ledger], "add these to the ledger"
    assert now == pytest.approx({name: float(value) for name, value in ledger.items()}, abs=0.03)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["--dtype", "float16"], lambda case: case["dtype"] == "float16"),
        (["--without", "causal,bias"], lambda case: not {"causal", "bias"} & {*case["features"]}),
        (
            ["--only", "causal", "--only", "cross"],
            lambda c: {*c["features"]} <= {"causal", "cross", *PLAIN},
        ),
    ],
)
def test_a_filter_only_leaves_cases_out(everything, few, tmp_path, options, kept):
    assert vectors("export", tmp_path, *options).returncode == 0
    offered = {recipe.id for recipe in exporting.recipes()}
    assert read_manifest(tmp_path).cases == [c for c in everything.cases if c["id"] in offered and kept(c)]


def test_usage_errors_name_the_nearest_choice_without_torch(tmp_path):
    calls = [["--help"], ["export", "--help"], ["check", "--help"], ["check", "nowhere", "results"]]
    calls += [["export", "out", *bad.split()] for bad in ("--only casual", "--dtype bloat16", "--kind mha")]
    script = (
        "import sys; from attnspec.cli import app\n"
        f"print([app(['vectors', *call], standalone_mode=False) for call in {calls}], 'torch' in sys.modules)"
    )
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert ran.stdout.endswith("[0, 0, 0, 2, 2, 2, 2] False\n"), ran.stderr
    assert "Did you mean 'causal'?" in ran.stderr
    assert not list(tmp_path.iterdir())


def test_an_empty_selection_writes_nothing(few, tmp_path):
    assert "No case" in refusal("export", tmp_path / "out", "--without", "causal,non_causal")
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_an_earlier_one_and_nothing_else(few, tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "vectors")
    (folder / "notes.txt").write_text("mine")
    assert vectors("export", folder).returncode == 0
    files = {"notes.txt", "README.md", "manifest.json", "manifest.schema.json"}
    assert set(map(str, contents(folder))) == files | {case["file"] for case in read_manifest(folder).cases}


@pytest.mark.parametrize(
    ("earlier", "name"),
    [(False, "README.md"), (False, "manifest.json"), (False, "cases/mine"), (True, "cases/mine")],
)
def test_an_export_destroys_no_file_of_others(few, tmp_path, earlier, name):
    if earlier:
        shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    for folder in tmp_path, tmp_path / "new/..":
        assert name.partition("/")[0] in refusal("export", folder)
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_no_half_written_folder(few, tmp_path, monkeypatch):
    earlier, write = shutil.copytree(SAMPLE, tmp_path / "earlier"), Path.write_bytes

    def until_full(path, content):
        if path.name == "manifest.json":
            raise OSError(28, "No space left on device")
        write(path, content)

    monkeypatch.setattr(Path, "write_bytes", until_full)
    for folder in earlier, tmp_path / "new/vectors":
        assert "No space left" in refusal("export", folder)
    assert list(tmp_path.iterdir()) == [earlier]
    assert contents(earlier) == contents(SAMPLE)


def test_the_first_format_still_opens(results):
    ran = vectors("check", SAMPLE, results, "--strict")
    assert (ran.returncode, ran.stdout.split()[0]) == (0, "CONFORMS")


@pytest.mark.parametrize("error", [1e-3, torch.nan, torch.inf])
def test_one_wrong_element_is_reported(results, tmp_path, error):
    output = taken_out(results, CAUSAL)
    output[0, 0, 1, 0] += error
    np.save(results / f"{CAUSAL}.output.npy", output.numpy())
    ran = vectors("check", SAMPLE, results, "--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    assert ran.returncode == 1
    assert "output[0, 0, 1, 0] is" in ran.stdout and CAUSAL in (tmp_path / "r.html").read_text()
    checks = json.loads((tmp_path / "r.json").read_text())["checks"]
    assert [c["counterexample"]["failing_ids"] for c in checks if c["status"] == "fail"] == [[CAUSAL]]


def test_a_hazard_fails_only_when_strict(results):
    np.save(results / f"{EMPTY}.output.npy", taken_out(results, EMPTY).numpy() * np.nan)
    assert [vectors("check", SAMPLE, results, *how).returncode for how in ([], ["--strict"])] == [0, 1]


def test_a_missing_result_is_no_pass(results):
    np.save(results / f"{GRADIENTS}.output.npy", taken_out(results, GRADIENTS).numpy())
    (results / f"{EMPTY}.safetensors").rename(results / "misspelt.safetensors")
    ran = vectors("check", SAMPLE, results)
    assert (ran.returncode, ran.stdout.split()[0]) == (2, "INCONCLUSIVE")
    assert all(
        text in ran.stdout for text in (GRADIENTS, EMPTY, "misspelt.safetensors", "missing for 2 of 5")
    )


def test_a_folder_without_results_is_an_error(tmp_path):
    assert "holds no result" in refusal("check", SAMPLE, tmp_path)
    assert "No such file" in refusal("check", SAMPLE, tmp_path / "absent")
    assert "no tensor named" in refusal("check", SAMPLE, SAMPLE / "cases")  # the answers are no results


@pytest.mark.parametrize(
    "spell",
    [
        lambda x: x.float().numpy(),
        lambda x: np.asfortranarray(x.double().numpy().astype(">f8")),
        lambda x: x.view(torch.uint16).numpy(),
        lambda x: x.view(torch.int16).numpy(),
        lambda x: x.view(torch.int16).numpy().view("V2"),  # as ml_dtypes saves it
        lambda x: x,
        pytest.param(
            lambda x: x.view(torch.uint16),
            marks=pytest.mark.skipif(safetensors.__version__ < "0.5", reason="it cannot write uint16"),
        ),
    ],
)
def test_bfloat16_arrives_in_many_forms(results, spell):
    right = taken_out(results, BFLOAT).bfloat16()
    for output, status in (right, 0), (right.flip(-1), 1):
        if isinstance(spelt := spell(output), np.ndarray):
            np.save(results / f"{BFLOAT}.output.npy", spelt)
        else:
            save_file({"output": spelt}, results / f"{BFLOAT}.safetensors")
        assert vectors("check", SAMPLE, results).returncode == status


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_loss_may_have_one_axis(results, shape):
    np.save(results / f"{LOSS}.loss.npy", taken_out(results, LOSS, "loss").numpy().reshape(shape))
    assert vectors("check", SAMPLE, results).returncode == 0


def saved(path, tensor):
    np.save(path, tensor.numpy()) if path.suffix == ".npy" else save_file(
        {"output": tensor.contiguous()}, path
    )
    return path


DAMAGE = {
    "truncated": (lambda path, x: os.truncate(saved(path, x), path.stat().st_size - 1), ""),
    "half a header": (lambda path, x: os.truncate(saved(path, x), 20), ""),
    "empty": (lambda path, x: path.touch(), ""),
    "trailing bytes": (lambda path, x: os.truncate(saved(path, x), path.stat().st_size + 8), ""),
    "oversized": (lambda path, x: os.truncate(saved(path, x), 2**36), "oversized"),
    "misshapen": (
        lambda path, x: saved(path, x.transpose(1, 2)),
        "has shape [1, 3, 1, 2]; expected [1, 1, 3, 2]",
    ),
    "narrower": (lambda path, x: saved(path, x.half()), "is float16; a float32 case takes"),
    "integers": (lambda path, x: saved(path, x.int()), "a float32 case takes"),
    "a pickle": (lambda path, x: path.write_bytes(pickle.dumps(x.numpy())), ""),
    "a pipe": (lambda path, x: os.mkfifo(path), "not a regular file"),
}


@pytest.mark.parametrize("suffix", ["output.npy", "safetensors"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_result_file_is_named(results, suffix, damage):
    (write, reason), path = DAMAGE[damage], results / f"{CAUSAL}.{suffix}"
    write(path, taken_out(results, CAUSAL))
    message = refusal("check", SAMPLE, results)
    path.unlink()
    assert str(path) in message and reason in message


def test_objects_in_a_npy_file_are_never_unpickled(results, tmp_path):
    class Tripwire:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    np.save(results / f"{CAUSAL}.output.npy", np.full(taken_out(results, CAUSAL).shape, Tripwire()))
    assert CAUSAL in refusal("check", SAMPLE, results)
    assert not (tmp_path / "unpickled").exists()


def test_two_files_for_one_result_are_refused(results):
    np.save(results / f"{CAUSAL}.output.npy", load_file(results / f"{CAUSAL}.safetensors")["output"].numpy())
    assert "Both" in refusal("check", SAMPLE, results)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda text: text[:-40], "not JSON"),
        (lambda text: "[" * 100_000, "recursion"),
        (lambda text: "[]", "not of type 'object'"),
        (lambda text: text + " " * 2**24, "oversized"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "format_version is 2"),
        (lambda text: text.replace('"results"', '"outputs"'), "$.cases[0]: 'results' is a required"),
        (lambda text: text.replace('"cases/', '"../results/'), "outside the folder"),
        (lambda text: text.replace('"cases/', f'"{SAMPLE}/cases/'), "outside the folder"),
        (lambda text: text.replace('"id": "', '"id": "../'), "$.cases[0].id"),
        (lambda text: text.replace(f'"{EMPTY}"', f'"{CAUSAL}"'), "2 cases have the id"),
    ],
)
def test_a_bad_manifest_is_named(results, tmp_path, edit, reason):
    path = shutil.copytree(SAMPLE, tmp_path / "vectors") / "manifest.json"
    path.write_text(edit(path.read_text()))
    message = refusal("check", path.parent, results)
    assert str(path) in message and reason in message


def test_a_damaged_or_displaced_case_is_named(results, tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "vectors")
    path = folder / f"cases/{CAUSAL}.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    assert f"{path}: its size or checksum" in refusal("check", folder, results)
    path.unlink()
    assert f"{path}: there is no such file" in refusal("check", folder, results)
    path.symlink_to(SAMPLE / "cases" / path.name)
    assert "outside the folder" in refusal("check", folder, results)


@pytest.fixture(scope="module")
def for_c(tmp_path_factory):
    """Exported by the command in the example's own comment."""
    folder, source = tmp_path_factory.mktemp("for_c"), C_SOURCE.read_text()
    options = source.partition("attnspec vectors export vectors")[2].partition("cc ")[0]
    assert vectors("export", folder, *(word for word in options.split() if word not in "*\\")).returncode == 0
    return read_manifest(folder)


@pytest.mark.parametrize(
    ("right", "wrong", "broken"),
    [
        ("", "", None),
        ("h / (q.heads / k.heads)", "h % k.heads", "attention.grouping"),
        ("out[d] * decay +", "out[d] +", "attention.tiles"),
        ("peak = -INFINITY", "peak = 0", "accuracy.float32"),
        ("i + offsets[b] + 1", "i + 1", "attention.causal_edge"),
    ],
)
def test_the_c_example_conforms_and_its_mutants_do_not(for_c, tmp_path, right, wrong, broken):
    (tmp_path / "port.c").write_text(C_SOURCE.read_text().replace(right, wrong))
    subprocess.run(["cc", "-std=c99", "-O1", "port.c", "-o", "port", "-lm"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "port", for_c.folder, tmp_path], check=True)
    report = check(for_c, tmp_path, strict=True)
    assert report[broken].status == "fail" if broken else report.verdict == "conforms"
