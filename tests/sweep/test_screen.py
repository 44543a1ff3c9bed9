"""`ablate screen`, on real runs."""

import json

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import LAB_MODEL, save_tiny_model, train_here

from ablate.analysis.findings import analyse
from ablate.errors import InputError
from ablate.launch.execute import Executor
from ablate.recipe.registry import catalogue
from ablate.records.screens import SCREENS
from ablate.spec.spec import load_spec
from ablate.sweep.schedule import Schedule
from ablate.sweep.screen import screen
from support import cli, numbers, plan_of, quick, stored_runs, write

SHAPE = ["rollout.prompts=8", "train.steps=3"]
BASE = "base: {tricks: [group_mean, group_std]}\n"
TOKEN = BASE + "design: {add_one: [token_level_loss]}"


def screened(launcher, out, text, *overrides, at=(0, 2), catalogue=False):
    spec = load_spec(str(write(out / "s.yaml", text)), quick(*SHAPE, *overrides))
    return screen(spec, launcher, out, at, catalogue=catalogue, rerun=False)


def shifts(ranking):
    return {each.arm: [point.shift for point in each.points] for each in ranking.arms}


def test_a_shift_is_the_distance_between_the_weights_of_real_runs_and_the_baseline_trains_undisturbed(
    launcher, tmp_path
):
    def weights(steps, *overrides):
        _, run = train_here(tmp_path / "real", *SHAPE, f"train.steps={steps}", *overrides, sweep=BASE)
        return flat(run.final_weights), numbers(run)

    def flat(folder):
        tensors = load_file(folder / "model.safetensors")
        return torch.cat([tensors[name].flatten() for name in sorted(tensors)]).double()

    text = BASE + "design: {add_one: [kl_loss, token_level_loss]}"
    measured, expected = shifts(screened(launcher, tmp_path, text))["with_token_level_loss"], []
    for step in (0, 2):
        before, (after, steps) = weights(step)[0] if step else flat(LAB_MODEL), weights(step + 1)
        arm, _ = weights(step + 1, f"tricks.token_level_loss.start_at={step}")
        expected.append(float((arm - after).norm() / (after - before).norm()))
    assert measured == pytest.approx(expected, rel=0.01)
    (screen_run,) = stored_runs(tmp_path / SCREENS).values()
    assert numbers(screen_run)[1:] == steps[1:3]


def test_two_ranks_give_the_shifts_of_one(launcher, tmp_path):
    text = BASE + "design: {add_one: [token_level_loss, kl_loss: {coef: 1.0}]}"
    one, two = (shifts(screened(launcher, tmp_path, text, f"train.ranks={n}", at=[1])) for n in (1, 2))
    assert two == {arm: pytest.approx(values, rel=0.02) for arm, values in one.items()}
    assert min(one.values()) > [0.01]


def test_under_a_lag_it_starts_where_a_correction_can_act_and_leaves_the_held_weights_alone(launcher, tmp_path):
    settings = ["rollout.lag=2", "train.steps=8"]
    text = BASE + "design: {add_one: [truncated_is]}"
    (arm,) = screened(launcher, tmp_path, text, *settings, "rollout.ranks=1", at=[]).arms
    assert [(point.step, point.shift > 1e-3) for point in arm.points] == [(2, True), (4, True), (6, True)]
    (screen_run,) = stored_runs(tmp_path / SCREENS).values()
    _, run = train_here(tmp_path / "real", *SHAPE, *settings, sweep=BASE)
    assert numbers(screen_run)[1:] == numbers(run)[1:7]


def test_the_suggested_sweep_keeps_what_each_arm_is_compared_with(launcher, tmp_path):
    arms = "arms: {a: {}, b: {tricks: [token_level_loss]}, c: {against: b, tricks: [token_level_loss, random_reward]}}"
    variants = plan_of(tmp_path, screened(launcher, tmp_path, BASE + arms, at=[0]).sweep).manifest.variants
    assert [(each.arm, each.against) for each in variants] == [("a", None), ("b", None), ("c", "b")]


def test_it_measures_at_the_full_learning_rate(launcher, tmp_path):
    text = BASE + "design: {add_one: [no_clip]}"
    plain, warming = (
        shifts(screened(launcher, tmp_path, text, "rollout.prompts=16", "train.minibatches=4", x, at=[0]))
        for x in ("train.warmup=0", "train.warmup=1000")
    )
    assert plain == warming
    assert plain["with_no_clip"][0] > 0.01


def test_a_ladder_is_measured_rung_by_rung_on_another_architecture_with_lora(launcher, tmp_path):
    model = [f"model.path={save_tiny_model(tmp_path / 'model', 'gpt2')}", "lora.rank=2"]
    text = "base: {tricks: [random_reward, group_mean]}\ndesign: {ladder: [token_level_loss, clip_lower]}"
    measured = shifts(screened(launcher, tmp_path, text, *model, at=[0]))
    assert measured["then_token_level_loss"][0] > measured["then_clip_lower"][0] == 0


def test_the_catalogue_is_ranked_and_the_suggested_sweep_plans(launcher, tmp_path):
    ranking = screened(launcher, tmp_path, TOKEN, at=[0], catalogue=True)
    summary, by_arm = ranking.summary(), {each.arm: each for each in ranking.arms}
    left_out = [note.removeprefix("Left out (").partition(")")[0].split(", ") for note in ranking.notes]
    assert {arm.partition("_")[2] for arms in (by_arm, *left_out) for arm in arms} == set(catalogue().tricks)
    assert any({"with_turn_gae", "with_turn_ratio"} < set(arms) for arms in left_out)
    assert [each["arm"] for each in summary["ranking"] if each["own_rollout"]] == ["with_dynamic_sampling"]
    assert {each["arm"] for each in summary["not_measured"]} == {
        *("with_drop_solved", "with_easy_first", "with_replay_successes", "with_skip_no_signal", "with_stale_rollouts")
    }
    assert by_arm["with_clip_lower"].mean.shift == 0 < by_arm["with_reward_scale"].mean.shift < 0.01
    assert 0.5 < by_arm["with_random_reward"].mean.shift < 2 * by_arm["with_random_reward"].mean.other_rollout
    top = [each["arm"] for each in summary["ranking"] if each["arm"] != "with_random_reward"][:4]
    suggested = plan_of(tmp_path, ranking.sweep).manifest
    assert ([variant.arm for variant in suggested.variants], suggested.traps) == (["baseline", *top], [])


def test_what_cannot_be_measured_says_why(launcher, tmp_path):
    arms = "arms: {a: {}, model: {kind: aligned}, warm: {train.warmup: 2}, wild: {train.lr: 1e39}, "
    arms += "hot: {rollout.temperature: 2}}"
    notes = {each.arm: each.note for each in screened(launcher, tmp_path, BASE + arms, at=[0]).arms}
    expected = {"model": "model.path", "warm": "schedule", "wild": "diverged", "hot": "no shared rollout"}
    assert [arm for arm, words in expected.items() if words not in notes[arm]] == []
    (still,) = screened(launcher, tmp_path, TOKEN, "train.lr=0", at=[0]).arms
    assert (still.mean, "made no update" in still.note) == (None, True)
    for text, at, message in ((TOKEN, [4], "from 0 to train.steps"), ("arms: {a: {}}", [], "no arm to screen")):
        with pytest.raises(InputError, match=message):
            screened(launcher, tmp_path, text, at=at)


def test_a_shift_that_includes_other_minibatches_says_so(launcher, tmp_path):
    text = BASE + "design: {add_one: [zero_variance_filter, token_level_loss]}"
    for count, expected in ((1, []), (2, ["with_zero_variance_filter"])):
        arms = screened(launcher, tmp_path, text, f"train.minibatches={count}", at=[0]).arms
        assert [each.arm for each in arms if "changes the mini-batches" in each.note] == expected


def test_an_arm_that_loses_the_baselines_replay_buffer_says_so(launcher, tmp_path):
    text = "base: {tricks: [group_mean, replay_successes]}\n"
    text += "arms: {a: {}, weighted: {rewards: [task: {weight: 2}]}, token: {tricks: [token_level_loss]}}"
    arms = screened(launcher, tmp_path, text, "tricks.replay_successes.solved_score=1", at=[0, 2]).arms
    noted = [(each.arm, x.step) for each in arms for x in each.points if "cannot replay" in x.note]
    assert noted == [("weighted", 2)]


def test_run_measures_briefly_and_the_report_also_uses_what_the_command_measured(tmp_path, no_mlflow):
    arguments = [write(tmp_path / "s.yaml", f"seeds: 1\n{TOKEN}"), *quick(*SHAPE), "--json", "--out", tmp_path]
    assert json.loads(cli("run", *arguments).stdout)["comparisons"][0]["shift"]["steps"] == [0]
    (point,) = json.loads(cli("screen", *arguments, "--at", 2).stdout)["arms"]
    assert (point["arm"], point["cell"], point["step"], point["shift"] > 0) == ("with_token_level_loss", {}, 2, True)
    assert json.loads(cli("run", *arguments).stdout)["comparisons"][0]["shift"]["steps"] == [0, 2]
    assert (len(stored_runs(tmp_path)), len(stored_runs(tmp_path / SCREENS))) == (2, 2)


def test_a_file_that_only_an_arms_reward_reads_is_in_the_screens_id(launcher, tmp_path):
    source = "def bonus(completions, **_):\n    weight = float(open(__file__[:-4] + 'w.txt').read())\n"
    write(tmp_path / "r.py", source + "    return [weight * len(text) for text in completions]\n")

    def shift(weight):
        write(tmp_path / "w.txt", weight)
        return shifts(screened(launcher, tmp_path, BASE + "arms: {a: {}, b: {rewards: [task, 'r.py:bonus']}}", at=[0]))[
            "b"
        ][0]

    assert shift("0") == 0 < shift("5")
    assert (shift("0"), len(stored_runs(tmp_path / SCREENS))) == (0, 2)


def test_a_critics_warm_up_is_skipped(launcher, tmp_path):
    text = "base: {tricks: [gae: {warmup: 1}]}\ndesign: {add_one: [token_level_loss]}"
    assert min(shifts(screened(launcher, tmp_path, text, at=[0, 1]))["with_token_level_loss"]) > 0


def test_the_brief_screen_of_a_branch_continues_from_the_trunk_and_the_command_agrees(launcher, tmp_path):
    text = "seeds: 1\nbranch_at: 1\narms: {a: {recipe: grpo}, b: {recipe: ppo}}"
    schedule = Schedule(load_spec(str(write(tmp_path / "s.yaml", text)), quick(*SHAPE)), tmp_path)
    manifest = schedule.follow(Executor([schedule.plan()], launcher, tmp_path))
    (brief,), shift = stored_runs(tmp_path / SCREENS).values(), analyse(manifest, tmp_path).comparisons[0].shift
    assert (brief.read("provenance")["resumed_at"], shift.steps) == (1, [2])
    assert shifts(screened(launcher, tmp_path, text, at=[0, 2, 3]))["b"][1] == shift.shift
    assert analyse(manifest, tmp_path).comparisons[0].shift.steps == [2, 3]


def test_the_catalogue_starts_from_a_recipe_on_the_command_line(launcher, tmp_path):
    ranking = screened(launcher, tmp_path, "arms: {only: {}}", "recipe=dr_grpo", at=[0], catalogue=True)
    assert "without_constant_length_loss" in shifts(ranking)
    assert ("recipe=" in ranking.sweep, plan_of(tmp_path, ranking.sweep).manifest.traps) == (False, [])


@pytest.mark.parametrize(
    "rungs",
    [
        "{a: {without: [group_std]}, b: {tricks: [group_std]}}",
        "{a: {tricks: [clip_higher], train: {lr: 1e-3}}, b: {recipe: grpo, train: {epochs: 2}}}",
        "{a: {tricks: clip_higher}, b: {tricks: [clip_higher: {high: 0.5}]}, c: {without: clip_higher}}",
        "{a: {tricks.clip_higher.high: 0.5}, b: {tricks: [clip_higher]}}",
        "{a: {without: [group_std]}, b: {tricks.group_std: true}, c: {recipe: ppo}}",
    ],
)
def test_a_suggested_sweep_has_the_same_runs_as_the_arms_that_it_was_written_from(tmp_path, rungs):
    original = plan_of(tmp_path, f"{BASE}design: {{ladder: {rungs}}}").manifest
    text = load_spec(str(tmp_path / "sweep.yaml")).template().text("x", {x.arm: [x.arm] for x in original.variants}, 5)
    assert [x.run_ids for x in plan_of(tmp_path, text).manifest.variants] == [x.run_ids for x in original.variants]
