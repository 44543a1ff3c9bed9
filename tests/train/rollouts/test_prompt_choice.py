"""Tricks that weigh prompts, keep state for each, or replay responses, as the real loop runs them."""

import re
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny_models import LAB_MODEL, train_here

import ablate
from ablate.recipe.prompts import chances_of, first_prompt_states, next_prompt_states, prompt_weights
from ablate.records.checkpoints import Checkpoints
from ablate.records.run_folder import RunFolder
from ablate.train.checkpointing import Position
from ablate.train.replay_buffer import ReplayBuffer, Stored
from ablate.train.rollouts.order_of_prompts import Drawer, draws
from ablate.train.rollouts.rollout import Collector
from ablate.train.run import train
from ablate.train.types import Completion
from support import (
    ONE_ARM,
    ROOT,
    finish,
    jobs_of,
    numbers,
    plan_of,
    quick,
    record_of,
    setup_of,
    write,
    write_rows,
)

FEW = ("data.train.count=6", "difficulty=easy", "rollout.group_size=4", "eval.problems=2", "train.steps=6")
CURRICULUM_AND_REPLAY = "tricks=[grpo, frontier: {floor: {from: 0.01, to: 0.1}}, drop_solved, replay_successes]"
PROBE = """
from ablate import slots

class Probe(slots.PromptWeight, slots.TokenPenalty):
    name = "probe"
    until: int = 99
    unhashable: dict = {}

    @property
    def reads_columns(self):
        return ("level", "topic")

    def first_prompt_state(self):
        return {"visits": 0.0}

    def next_prompt_state(self, state, inputs):
        return {"visits": state["visits"] + 1}

    def prompt_weight(self, inputs):
        return (inputs.column("topic") == ["even", "odd"][inputs.step % 2]) * (inputs.step <= self.until)

    def penalty(self, inputs):
        inputs.note("probe/step", inputs.rewards * 0 + inputs.step)
        inputs.note("probe/odd", inputs.column("level") % 2)
        inputs.note("probe/topic", inputs.rewards.new_tensor(inputs.column("topic") == "odd"))
        inputs.note("probe/visits", inputs.prompt_state(self)["visits"])
        return 0 * inputs.logp
"""


def documented(language):
    page = (ROOT / "docs/plugins.md").read_text()
    return re.search(f"```{language}\n(# frontier.*?)```", page, re.DOTALL)[1]


def with_frontier(folder):
    return f"plugins: [{write(folder / 'frontier.py', documented('python'))}]\n"


@pytest.fixture
def rollouts(monkeypatch):
    collected, collect = [], Collector.collect

    def recording(*arguments):
        collected.append(collect(*arguments))
        return collected[-1]

    monkeypatch.setattr(Collector, "collect", recording)
    return collected


class Counting(ablate.slots.PromptWeight):
    name = "counting"
    key: str = "total"
    factor: float = 1.0

    def first_prompt_state(self):
        return {"total": 1.0}

    def next_prompt_state(self, state, inputs):
        return {self.key: state["total"] + self.factor * inputs.rewards.sum()}

    def prompt_weight(self, inputs):
        return inputs.prompt_state(self)["total"]


def observed(recipe, states, ids=(2, 2, 0, 0, 2, 2)):
    inputs = {"rewards": [1, 1, 0, 9, 1, 0], "groups": [0, 0, 1, 1, 2, 2], "mask": [[1], [1], [1], [0], [1], [1]]}
    return next_prompt_states(recipe, [inputs | {"prompt_ids": ids, "prompt_states": states}], states)


def test_every_group_updates_its_prompt_without_its_failed_episodes_and_the_old_state_is_kept():
    recipe = ablate.compose([Counting()])
    first = first_prompt_states(recipe, 3, {})
    states = observed(recipe, first)
    assert (first["counting"]["total"].tolist(), states["counting"]["total"].tolist()) == ([1, 1, 1], [1, 1, 4])
    assert chances_of(prompt_weights(recipe, 3, prompt_states=states)).tolist() == [0.25, 0.25, 1]


@pytest.mark.parametrize(
    ("trick", "message"),
    [(Counting(key="other"), r"one number for each of \['total'\]"), (Counting(factor=1e39), "finite")],
)
def test_a_wrong_prompt_state_names_the_trick(trick, message):
    recipe = ablate.compose([trick])
    with pytest.raises(ablate.InputError, match=f"counting.next_prompt_state .*{message}"):
        observed(recipe, first_prompt_states(recipe, 3, {}))


def test_a_million_prompts_take_four_bytes_each_in_a_checkpoint(tmp_path):
    recipe = ablate.compose([Counting()])
    states = observed(recipe, first_prompt_states(recipe, 10**6, {}), [999_999] * 6)
    Position(prompt_states=states).save(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 4.001e6
    assert Position.load(tmp_path).prompt_states["counting"]["total"][-2:].tolist() == [1, 4]


def test_prompts_are_used_in_proportion_to_their_chances_and_equal_chances_change_nothing(tmp_path):
    drawer, position = Drawer(4, 7, setup_of(plan_of(tmp_path, ONE_ARM)).config, None), Position(problems_drawn=3)
    shuffled = list(islice(draws(4, 7), 20_000))
    assert list(islice(drawer.chosen(position, 1, torch.ones(4)), 9)) == list(
        zip(shuffled[3:12], range(4, 13), strict=True)
    )
    chosen = list(islice(drawer.chosen(position, 1, torch.tensor([1, 0.5, 0.25, 0])), 7000))
    assert all(shuffled[drawn - 1] == index for index, drawn in chosen)
    assert Counter(index for index, _ in chosen) == pytest.approx({0: 4000, 1: 2000, 2: 1000}, rel=0.07)
    weights = {"first": (torch.arange(4) != shuffled[0]).double(), "later": (torch.arange(4) != shuffled[3]).double()}
    assert drawer.skipped_shares(position, 0, weights) == {"first": 1 / 3, "later": 0}


def stored(prompt_id, step, length):
    return Stored.of(prompt_id, step, Completion((step,) * length, (-0.1 * step,) * length, step % 2 == 0), (0.1, step))


def contents(buffer):
    return [[(x.step, x.completion(), x.scores) for x in buffer.latest(prompt_id, 99)] for prompt_id in range(4)]


def test_a_full_buffer_drops_from_the_prompt_that_has_waited_longest():
    buffer = ReplayBuffer()
    buffer.keep([stored(0, 1, 3), stored(1, 2, 3), stored(0, 3, 3), stored(0, 4, 3), stored(2, 5, 3)], 2, 9)
    assert [[step for step, *_ in prompt] for prompt in contents(buffer)] == [[4, 3], [], [5], []]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 5)), max_size=20), st.integers(0, 20), st.integers(1, 30))
def test_a_buffer_keeps_its_limits_and_continues_the_same_after_loading(tmp_path_factory, rows, cut, max_tokens):
    responses = [stored(prompt_id, step, length) for step, (prompt_id, length) in enumerate(rows)]
    whole, loaded, file = ReplayBuffer(), ReplayBuffer(), tmp_path_factory.mktemp("replay") / "buffer"
    whole.keep(responses[:cut], 2, max_tokens)
    whole.save(file)
    loaded.load(file)
    for buffer in (whole, loaded):
        buffer.keep(responses[cut:], 2, max_tokens)
    assert contents(loaded) == contents(whole)
    assert sum(len(x.ids) for prompt in contents(whole) for _, x, _ in prompt) == whole.tokens <= max_tokens
    assert max(map(len, contents(whole))) <= 2


def test_a_replayed_response_is_clipped_against_the_policy_that_sampled_it():
    logp = torch.zeros(2, 1, requires_grad=True)
    inputs = {"logp": logp, "old_logp": logp.detach(), "advantages": [[1], [1]], "mask": [[1], [1]], "replayed": [0, 1]}
    loss = ablate.compose([]).loss(**inputs, sampler_logp=np.log([[0.5], [0.5]]).astype(np.float32))
    assert (loss.item(), *torch.autograd.grad(loss, logp)[0][:, 0]) == pytest.approx((-1.1, -0.5, 0))
    with pytest.raises(ablate.InputError, match=r"replayed response needs .* `sampler_logp`"):
        ablate.compose([]).loss(**inputs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("tricks=[replay_successes] rollout.engine=vllm rollout.top_p=0.9", "needs its old log-probabilities"),
        ("tricks=[replay_successes] env.tools=[python]", "this run plays episodes"),
        ("tricks.clip_higher.high=[0.4,0.2]", "a schedule such as"),
        ("tricks.clip_higher.high.stop_at=3", "stop_at goes beside high"),
        ("tricks=[drop_solved] recipe=dpo", "reads its responses from a file"),
    ],
)
def test_what_cannot_work_is_refused_in_the_plan(tmp_path, settings, message):
    with pytest.raises(ablate.InputError, match=message):
        plan_of(tmp_path, ONE_ARM, *settings.split())


def test_a_trick_that_does_not_fit_the_profiles_environment_is_blamed_on_the_users_line(tmp_path):
    with pytest.raises(ablate.InputError, match=r"sweep\.yaml:3: .*plays episodes"):
        plan_of(tmp_path, "profile: agent\narms:\n  a: {tricks: [replay_successes]}")


@pytest.mark.families
def test_a_trick_gets_the_step_the_columns_and_its_state_and_a_run_with_no_prompt_left_says_so(tmp_path):
    rows = [{"question": f"{n} 1 = ", "answer": "1", "level": n, "topic": ["even", "odd"][n % 2]} for n in range(5)]
    data = [
        f"data.{use}={write_rows(tmp_path / f'{use}.jsonl', x)}" for use, x in (("train", rows[:4]), ("eval", rows[4:]))
    ]
    settings = [*data, "tricks=[probe: {until: 4}]", "train.steps=6", "rollout.prompts=2", "rollout.max_tokens=3"]
    outcome, run = train_here(tmp_path, *settings, sweep=f"plugins: [{write(tmp_path / 'probe.py', PROBE)}]\n")
    assert (outcome.status, outcome.reason) == (
        "starved",
        "At step 5 probe left none of the 4 training prompts to sample.",
    )
    *steps, last = numbers(run)[1:]
    assert [[step[f"probe/{name}"] for name in ("step", "odd", "topic")] for step in steps] == [
        [n, n % 2, n % 2] for n in (1, 2, 3, 4)
    ]
    assert [step["probe/visits"] > 0 for step in steps] == [False, False, True, True]
    assert [step["prompts/available"] for step in (*steps, last)] == [2, 2, 2, 2, 0]
    assert ("eval/accuracy" in last, last["trick/probe"]) == (True, 1)
    with pytest.raises(ablate.InputError, match="in the first step, probe left none"):
        train_here(
            tmp_path / "none", *data, "tricks=[probe: {until: 0}]", sweep=f"plugins: [{tmp_path / 'probe.py'}]\n"
        )


@pytest.mark.families
def test_replay_adds_a_prompts_own_earlier_response_and_stays_out_of_the_policys_metrics(tmp_path, rollouts):
    settings = [*FEW, "train.lr=3e-3", "train.minibatches=1", "tricks=[group_mean, replay_successes, greedy_reader]"]
    source = "from ablate import slots\nclass Reader(slots.AdvantageTerm):\n    name = 'greedy_reader'\n"
    source += "    needs = property(lambda self: frozenset({'greedy_rewards'}))\n"
    source += "    def advantage_term(self, inputs): return 0 * inputs.greedy_rewards\n"
    _, run = train_here(tmp_path, *settings, sweep=f"plugins: [{write(tmp_path / 'reader.py', source)}]\n")
    earlier, ratios = set(), []
    for rollout, step in zip(rollouts, numbers(run)[1:], strict=True):
        added = [x for x, flag in zip(rollout.responses, rollout.origins["replayed"], strict=True) if flag]
        assert {(x.prompt, x.completion.ids, x.completion.logp, x.grade.score) for x in added} <= earlier
        assert len(rollout.responses) - len(added) == len(rollout.sampled) == 16
        assert step["replay/responses"] == len(added)
        assert step["reward/raw"] == step["reward/shaped"] == np.mean([x.grade.score for x in rollout.sampled])
        assert step["policy/sampler_gap"] < 1e-4
        ratios += [step["policy/ratio"]] if added else []
        earlier |= {(x.prompt, x.completion.ids, x.completion.logp, 1) for x in rollout.sampled if x.grade.score}
    assert ratios
    assert all(abs(ratio - 1) > 1e-4 for ratio in ratios)


@pytest.mark.families
def test_after_a_branch_other_parameters_keep_the_prompts_states_and_the_buffer(tmp_path):
    same_effect = "tricks: [drop_solved: {pass_rate: 0.49}, replay_successes: {buffer_tokens: 9999999}]"
    base = "base: {tricks: [group_mean, drop_solved: {pass_rate: 0.5}, replay_successes]}"
    plan = plan_of(
        tmp_path, f"{base}\nbranch_at: 2\narms: {{a: {{}}, b: {{{same_effect}}}}}", *quick(*FEW, "train.steps=3")
    )
    runs = []
    for setup in {setup.arm: setup for setup in plan.setups.values()}.values():
        runs.append(run := RunFolder(tmp_path, setup.arm))
        with run.claim():
            train(setup.config, 0, LAB_MODEL, setup.dataset, run)
    assert numbers(runs[1]) == numbers(runs[0])
    assert numbers(runs[0])[3]["prompts/available"] < 6
    assert numbers(runs[0])[2]["replay/stored_tokens"] > 0


def test_half_of_the_prompt_state_hooks_is_refused():
    class Misspelt(ablate.slots.PromptWeight):
        name = "misspelt"
        first_prompt_state = update_prompt_state = Counting.first_prompt_state
        prompt_weight = Counting.prompt_weight

    with pytest.raises(ablate.InputError, match="must define next_prompt_state too"):
        ablate.compose([Misspelt()])


def assert_both_acted(run):
    for trick in ("frontier", "replay_successes"):
        assert any(step[f"trick/{trick}"] for step in numbers(run)[4:]), trick


@pytest.mark.families
def test_a_run_with_a_curriculum_and_replay_resumes_bit_for_bit(tmp_path):
    settings, checkpoints = [*FEW, CURRICULUM_AND_REPLAY, "train.checkpoint_every=3"], Checkpoints(tmp_path / "kept")
    _, whole = train_here(tmp_path / "whole", *settings, sweep=with_frontier(tmp_path), checkpoints=checkpoints)
    (checkpoint,) = checkpoints.complete()
    _, resumed = train_here(tmp_path / "resumed", *settings, sweep=with_frontier(tmp_path), resume_from=checkpoint)
    assert record_of(resumed) == record_of(whole)
    assert_both_acted(whole)
    assert any(step["replay/age"] > n for n, step in enumerate(numbers(whole)[4:]) if "replay/age" in step)


@pytest.mark.ranks
def test_with_a_curriculum_and_replay_two_ranks_give_the_gradients_of_one(launcher, tmp_path):
    # Under plain SGD, the change in the weights is the sum of the gradients.
    settings = [*FEW, CURRICULUM_AND_REPLAY, "train.optimizer=sgd", "train.momentum=0", "train.lr=0.02"]
    one, two = (
        finish(launcher, jobs_of(launcher, tmp_path, *settings, ranks, arms=with_frontier(tmp_path) + ONE_ARM))[0]
        for ranks in ("train.ranks=1", "train.ranks=2")
    )
    assert_both_acted(two)
    start, *ends = (load_file(x / "model.safetensors") for x in (LAB_MODEL, one.final_weights, two.final_weights))
    first, second = (torch.cat([(end[name] - start[name]).flatten() for name in start]) for end in ends)
    assert (first - second).norm() < 1e-3 * first.norm()


@pytest.mark.families
def test_the_documented_curriculum_runs_as_a_sweep(launcher, tmp_path):
    with_frontier(tmp_path)
    jobs = jobs_of(launcher, tmp_path, "data.train.count=4", "train.steps=3", arms=documented("yaml"))
    shuffled, frontier, fading = ([x.get("trick/frontier") for x in numbers(run)[1:]] for run in finish(launcher, jobs))
    assert (shuffled, frontier[0], fading[0]) == ([None] * 3, 0, 0)
    assert frontier[-1] > fading[-1] > 0
