"""`ablate.load`, a sweep as a dict, and how a `Result` displays itself."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from test_docs import examples

import ablate
from ablate.api import report
from ablate.cli.verdicts import print_verdicts
from ablate.planning.plan import make_plan
from ablate.records.manifest import load_manifest
from ablate.spec.spec import load_spec
from support import TWO_ARMS, plan_of, store_run, stored_sweep, sums, write, write_rows

SCORES = {"plain": [0.5, 0.52, 0.54], "centred": [0.7, 0.73, 0.76]}
IN_A_FILE = """
profile: lab
seeds: [0, 1]
base: {data.train: sums.jsonl, data.eval: null, train: {lr: 1e-4, steps: 3}, rewards: [mine.py]}
arms: {1: {}, centred: {tricks: [group_mean, clip_higher: {high: 0.28}], train.offload: false}}
across: {rollout.temperature: [0.7, 1.0]}
"""
IN_PYTHON = {
    "seeds": range(2),
    "base": {
        "data.train": Path("sums.jsonl"),
        "data.eval": None,
        "train": {"lr": np.float32(1e-4), "steps": np.int64(3)},
        "rewards": (np.str_("mine.py"),),
    },
    "arms": {1: {}, "centred": {"tricks": ("group_mean", {"clip_higher": {"high": 0.28}}), "train.offload": np.False_}},
    "across": {"rollout.temperature": np.array([0.7, 1], dtype=np.float32)},
}


def test_a_dict_gives_the_same_plan_as_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "sums.jsonl", sums(400))
    write(tmp_path / "mine.py", "def compute_score(data_source, solution_str, ground_truth):\n    return 0.0\n")
    from_dict, from_file = make_plan(load_spec(IN_PYTHON)).manifest, plan_of(tmp_path, IN_A_FILE).manifest
    assert (from_dict.name, len(from_dict.runs())) == ("sweep", 8)
    assert from_dict.model_dump(exclude={"command"}) == from_file.model_dump(exclude={"command"})


def contains_itself():
    sweep = {}
    sweep["base"] = sweep
    return sweep


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"arms": {"a": {"train.step": 1}}}, "sweep: arms.a.train.step: unknown key 'train.step'. Did you mean"),
        ({"base": {"rewards": [len]}}, "base.rewards: a sweep cannot have a value of type builtin.*in a file"),
        ({"seeds": {1, 2}}, "seeds: .* A set has no order"),
        ({"seeds": range(10**12)}, "more than 100,000 values"),
        ({"margin": np.nan}, "margin: should be a finite number"),
        ({"arms": {1: {}, "1": {}}}, "arms.1: this key is repeated"),
        ({"arms": {(1, 2): {}}}, "arms: a sweep cannot have a key of type tuple"),
        ({"question": "Is \boxed needed?"}, "question: .* Use a raw string"),
        (contains_itself(), "nested too deeply"),
        (["clip_higher"], "a sweep is a path, a name or a dict"),
    ],
)
def test_a_bad_dict_is_refused_by_its_key(tmp_path, sweep, message):
    with pytest.raises(ablate.InputError, match=message):
        ablate.run(sweep, out=tmp_path)


def test_the_command_in_the_report_of_a_dict_runs_the_same_sweep(tmp_path, monkeypatch, no_mlflow):
    monkeypatch.chdir(tmp_path)
    arms = {"plain": None, "centred": {"tricks": ["group_mean"]}}
    sweep = {"question": 'Isn\'t "$HOME" \\ `id`\n学 text?', "arms": arms, "screen": False}
    for variant, seed, run_id in make_plan(load_spec(sweep, ["train.steps=1"], "lab", [1, 2])).manifest.runs():
        store_run(tmp_path / "runs", run_id, {step: {"eval/accuracy": SCORES[variant.arm][seed]} for step in (0, 1)})
    result = ablate.run(sweep, {"train.steps": np.int64(1)}, profile="lab", seeds=np.arange(1, 3))
    assert result.comparisons["effect"].to_list() == [pytest.approx(0.215)]
    manifest = load_manifest(tmp_path / "runs", "sweep")
    (tmp_path / "runs" / "sweep" / "plan.json").unlink()
    command = shlex.quote(sys.executable) + manifest.command.removeprefix("python")
    again = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert again.stdout == f"{result}\n", again.stderr
    assert load_manifest(tmp_path / "runs", "sweep") == manifest


def test_the_dict_in_the_docs_plans(monkeypatch):
    monkeypatch.setattr(ablate, "run", lambda sweep: make_plan(load_spec(sweep)), raising=False)
    *definition, call = examples("commands", "python")[-1].splitlines()
    exec("\n".join(definition), scope := {"ablate": ablate})
    assert len(eval(call, scope).jobs) == 9


def test_load_reads_an_unfinished_sweep_and_writes_nothing(tmp_path):
    stored_sweep(tmp_path, f"name: mine\nseeds: 4\n{TWO_ARMS}", SCORES)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    result = ablate.load("mine", out=tmp_path)
    assert result.comparisons["effect", "n", "provisional"].rows() == [(pytest.approx(0.21), 3, True)]
    assert "helps (provisional)" in repr(result)
    assert "Report:" not in repr(result)  # There is none yet.
    assert ablate.load(tmp_path / "sweep.yaml", tmp_path).runs.equals(result.runs)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("swep", "unknown sweep 'swep'. Did you mean 'sweep'"),
        ("compared", "holds a report, but no sweep"),
        ({}, "pass the name or the file"),
    ],
)
def test_load_refuses_what_is_not_a_stored_sweep(tmp_path, name, message):
    stored_sweep(tmp_path, TWO_ARMS, SCORES)
    write(tmp_path / "compared" / "report.json", "{}")
    with pytest.raises(ablate.InputError, match=message):
        ablate.load(name, tmp_path)


def test_a_result_prints_what_the_command_prints(tmp_path, capsys):
    findings = report(stored_sweep(tmp_path, f"seeds: 2\n{TWO_ARMS}", SCORES), tmp_path)
    print_verdicts([findings], tmp_path, as_json=False)
    printed = [line.rstrip() for line in capsys.readouterr().out.strip().splitlines()]
    assert repr(ablate.load("sweep", tmp_path)).splitlines() == printed
    assert any(line.startswith("Trap in") for line in printed)


def test_the_result_of_compare_displays_itself(tmp_path):
    rows = [{"arm": arm, "seed": seed, "score": x} for arm, scores in SCORES.items() for seed, x in enumerate(scores)]
    result = ablate.compare(write_rows(tmp_path / "scores.jsonl", rows), baseline="plain", out=tmp_path)
    *_, row, _, last_line = repr(result).splitlines()
    assert (row.split()[:5], last_line) == (["centred", "3", "vs", "3", "+0.210"], f"Report: {result.report}")
    assert ">helps</td>" in result._repr_html_()
