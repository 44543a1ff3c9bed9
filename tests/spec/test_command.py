"""The `command.*` keys, and the ids of the runs that they describe."""

import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft7Validator
from programs import ARMS, command_sweep

from ablate.config.command import filled
from ablate.errors import InputError
from ablate.planning.plan import make_plan
from ablate.spec.schema import sweep_schema
from ablate.spec.spec import load_spec
from ablate.spec.yaml_nodes import load_file
from support import ONE_ARM, ROOT, plan_of, setup_of, write

RUN = "run: [python, '--seed={seed}', '{out}']"


def planned(path, *overrides):
    return make_plan(load_spec(str(path), overrides))


def test_arguments_add_up_and_options_merge_as_they_were_written(tmp_path):
    text = f"""
        metric: acc
        base:
          command:
            {RUN}
            args: [-a]
            options: {{lr: 1e-6, version: 1.10, algorithm: {{kl: null, use: [a, b]}}, +dir: "'{{out}}/x'"}}
        arms:
          one: {{command.args: [-b, 007], command.options.lr: 3e-6, command: {{env: {{MODE: on}}}}}}
    """
    config = setup_of(plan_of(tmp_path, text, "command.args=-c")).config
    options = ["+dir='{out}/x'", "algorithm.kl=null", "algorithm.use=[a,b]", "lr=3e-6", "version=1.10"]
    assert (config.words()[3:], config.env) == (["-a", "-b", "007", "-c", *options], {"MODE": "on"})
    assert Draft7Validator(sweep_schema()).is_valid(load_file(tmp_path / "sweep.yaml").to_python())


@given(st.text(), st.sampled_from(["a", "{seed}", "\\1", "a b"]))
def test_only_the_two_placeholders_are_replaced_and_only_once(text, out):
    text = text.replace("{seed}", "").replace("{out}", "")
    assert filled(f"{{out}}:{text}:{{seed}}", 3, out) == f"{out}:{text}:3"


@pytest.mark.parametrize(
    ("base", "entries", "message"),
    [
        ("command: python train.py", "", "should be a mapping"),
        ("command.run: python train.py", "", "one word per item"),
        ("command.run: [python, --seed={seed}]", "", "in quotes"),
        ("command.run: [python, {seed}]", "", 'in quotes: "{seed}"'),
        (f"command: {{{RUN}, options: {{data.seed: {{seed}}}}}}", "", 'in quotes: "{seed}"'),
        ("command.run: [python, train.py]", "", "same seed"),
        ("command.run: [python, '{seed}', '|', tee]", "", "No shell"),
        ("command.run: [A=1, python, '{seed}']", "", "set A under command.env"),
        ("command.args: ['{seed}']", "", "command.run is not set"),
        (f"command: {{{RUN}, arg: [a]}}", "", "Did you mean 'command.args'"),
        (f"command: {{{RUN}, gpus: -1}}", "", "command.gpus: should be greater"),
        (f"command: {{{RUN}, logs: train.log}}", "", "each other's logs"),
        (f"command: {{{RUN}, logs: '{{out}}/../x'}}", "", "each other's logs"),
        ("command: {run: [python, '{seed}'], logs: '{out}'}", "", "has no {out}"),
        (f"command: {{{RUN}, inputs: [sweep.yam]}}", "", "Did you mean"),
        (f"command: {{{RUN}, env: {{CUDA_VISIBLE_DEVICES: 0}}}}", "", "Set command.gpus"),
        (f"command: {{{RUN}, args: [lr=1], options: {{lr: 2}}}}", "", "in both"),
        (f"command: {{{RUN}}}, train.lr: 1e-6", "", "train.lr is a setting of ablate's own trainer"),
        (f"command: {{{RUN}}}, tricks: [clip_higher]", "", "tricks.clip_higher is a setting of"),
        (f"command: {{{RUN}}}", "profile: lab", "`profile: own`"),
        (f"command: {{{RUN}}}", "branch_at: 3", "branch_at needs ablate's own trainer"),
    ],
)
def test_mistakes_are_refused_with_their_cause(tmp_path, base, entries, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan_of(tmp_path, f"metric: acc\nbase: {{{base}}}\n{ARMS}\n{entries}")


def test_the_metric_must_be_named(tmp_path):
    with pytest.raises(InputError, match="must name the program's metric"):
        plan_of(tmp_path, f"base: {{command: {{{RUN}}}}}\n{ONE_ARM}")


def test_an_id_follows_what_the_program_gets_and_survives_a_move(tmp_path):
    project = tmp_path / "project"
    write(project / "data" / "a.txt", "1")
    sweep = command_sweep(project, inputs=["data"])
    ids = set(planned(sweep).jobs)
    for neutral in ("command.cpus=2", "command.resume=true", "command.logs='{out}'", "command.inputs=data/a.txt"):
        assert set(planned(sweep, neutral).jobs) == ids
    for change in ("command.args=-x", "command.options.x=1", "command.env.X=1", "command.gpus=2"):
        assert ids.isdisjoint(planned(sweep, change).jobs)
    write(project / "data" / ".notes", "x"), write(project / "data" / "__pycache__" / "a.pyc", "x")
    assert set(planned(shutil.copytree(project, tmp_path / "moved") / "s.yaml").jobs) == ids
    for name in ("data/a.txt", "data/new.txt", "train.py"):
        write(project / name, "2")
        assert ids.isdisjoint(planned(sweep).jobs)
        ids.update(planned(sweep).jobs)


def test_factors_combine_unless_they_set_the_same_flag(tmp_path):
    design = "seeds: 1\ndesign: {fractional: {a: {command.args: [--a, 1]}, b: {command.args: [%s]}}}"
    plan = planned(command_sweep(tmp_path, design % "--b=2"))
    assert (len(plan.jobs), setup_of(plan, "a+b").config.args) == (16, ["--a", "1", "--b=2"])
    for clash in ("--a=2", "--a, 2"):
        with pytest.raises(InputError, match="overrides what a sets: --a"):
            planned(command_sweep(tmp_path, design % clash))


def test_the_plan_finds_an_identical_arm_and_a_hidden_change(tmp_path):
    arms = "arms: {plain: {}, same: {command.cpus: 2}, lr: {command.options: {--lr: 1, --beta: 2}}}"
    traps = {trap.arm: trap for trap in planned(command_sweep(tmp_path, arms)).manifest.traps}
    assert {arm: trap.kind for arm, trap in traps.items()} == {"same": "identical", "lr": "confounded"}
    assert ("--beta" in traps["lr"].message, "--lr" in traps["lr"].message) == (True, False)
    assert planned(command_sweep(tmp_path, ARMS)).manifest.traps == []


@pytest.mark.parametrize(("name", "suffix"), [("trl", "jsonl"), ("verl", "parquet")])
def test_the_examples_plan_and_fit_the_schema(tmp_path, name, suffix):
    shutil.copytree(ROOT / "examples" / name, tmp_path, dirs_exist_ok=True)
    write(tmp_path / f"train.{suffix}", ""), write(tmp_path / f"test.{suffix}", "")
    plan = planned(tmp_path / "sweep.yaml")
    assert (len(plan.jobs), plan.manifest.traps) == (10, [])
    assert Draft7Validator(sweep_schema()).is_valid(load_file(tmp_path / "sweep.yaml").to_python())


def test_a_follow_up_sweep_passes_what_the_combined_factors_passed(tmp_path):
    design = """
seeds: 1
design:
  fractional:
    a: {command.args: [--a, 010], command.env.A: 1.10}
    b: {command: {args: [--b], env: {B: True}, options: {x: {y: [1e-6]}}}}
"""
    spec = load_spec(str(command_sweep(tmp_path, design)))
    write(spec.folder / "s.yaml", (spec.folder / "s.yaml").read_text().replace('"--out={out}"', '"--out={out}", 3.10'))
    spec = load_spec(str(spec.folder / "s.yaml"))
    follow_up = planned(write(tmp_path / "next.yaml", spec.template().text("next", {"a+b": ["a", "b"]}, 3)))
    assert setup_of(follow_up).config == setup_of(make_plan(spec), "a+b").config
    assert setup_of(follow_up).config.words()[-5:] == ["3.10", "--a", "010", "--b", "x.y=[1e-6]"]


def test_cells_and_search_choices_keep_their_spelling_and_ranges_stay_numbers(tmp_path):
    entries = f"{ONE_ARM}across: {{command.options.v: [3.1, 3.10]}}\n"
    entries += "tune: {space: {command.options.id: [007, True], command.options.lr: {low: 1e-6, high: 1, log: true}}}"
    spec = load_spec(str(command_sweep(tmp_path, entries)))
    assert [cell["command.options.v"] for cell, _ in spec.cells] == ["3.1", "3.10"]
    choices, search_range = spec.space.dimensions.values()
    assert (choices, search_range.low, search_range.log) == (["007", "True"], 1e-6, True)
