"""Built-in rewards and users' functions, each in its real process."""

import json
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from ablate.errors import InputError
from ablate.rewards.grader import Grader, RewardError, tolerance
from ablate.rewards.marks import Attempt
from ablate.spec.reward_specs import read_rewards
from ablate.spec.yaml_nodes import load_argument
from ablate.tasks.problem import Problem
from support import (
    ONE_ARM,
    is_gone,
    plan_of,
    read_problems,
    setup_of,
    sums,
    verl_row,
    wait_for,
    write,
    write_parquet,
    write_rows,
)

PROBLEM = Problem("q", "4", truth="4", row={"answer": "4"})
VERL = "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
TRL = "def compute_score(completions, **kwargs):\n"


def grader_of(folder, specs, source=None):
    if source:
        write(folder / "r.py", source)
    return closing(Grader(read_rewards(load_argument("rewards", specs), folder)))


def graded(folder, specs, *groups, source=None, problem=PROBLEM):
    with grader_of(folder, specs, source) as grader:
        found = grader.grade([[Attempt(problem, text, (1, 2), 7) for text in group] for group in groups])
    return [each for group in found for each in group]


def scores(*arguments, **options):
    return [each.fault or each.score for each in graded(*arguments, **options)]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("exact", {" New  York\n": 1, r"So \boxed{New York}": 1, "new york": 0, "New York City": 0}),
        ("exact: {ignore_case: true}", {"#### NEW YORK": 1, "": 0}),
        (
            "pattern: {regex: '<a>(.*?)</a>'}",
            {"<a>Oslo</a> <a>\nNew York</a>": 1, "<a>New York</a> <a></a>": 0, "New York": 0},
        ),
        ("format", {r"\boxed{1}": 1, "#### 1": 1, r"\boxed{}": 0, "#### Step 1\nno idea": 0, "1": 0}),
        ("format: {regex: '^<t>.*</t>$', weight: 0.5}", {"<t>a\nb</t>": 0.5, "a <t></t>": 0}),
        ("format: {regex: '(a+)+$', seconds: 0.2}", {"a" * 60 + "b": "timeout", "a": 1}),
    ],
)
def test_the_rewards_that_compare_text(tmp_path, spec, expected):
    assert scores(tmp_path, f"[{spec}]", expected, problem=Problem("q", "New York")) == list(expected.values())


@pytest.mark.parametrize("prefix", ["", "async "])
def test_verls_form_gets_the_row_as_verl_passes_it(tmp_path, prefix):
    (problem,) = read_problems(
        write_parquet(tmp_path / "a.parquet", [verl_row(Problem("q", {"n": [1]}))]), graded=False
    )
    source = prefix + (
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):\n"
        "    print('noise')\n"
        "    assert (data_source, ground_truth, extra_info) == ('lab/puzzle', {'n': [1]}, {'question': 'q'})\n"
        "    ground_truth['n'].clear()\n"
        "    return {'score': len(solution_str) + bonus, 'acc': solution_str == 'a', 'pred': 'text'}\n"
    )
    grades = graded(tmp_path, "[r.py: {arguments: {bonus: 0.5}}]", ["a", "bb"], source=source, problem=problem)
    assert [(each.score, each.details) for each in grades] == [
        (1.5, {"rewards/compute_score/acc": 1}),
        (2.5, {"rewards/compute_score/acc": 0}),
    ]


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize("prompt", ["q", [{"role": "user", "content": "q"}]])
def test_trls_form_gets_the_batch_as_trl_passes_it(tmp_path, prefix, prompt):
    (problem,) = read_problems(write_rows(tmp_path / "a.jsonl", [{"prompt": prompt, "topic": 5}]), graded=False)
    completions = [text if prompt == "q" else [{"role": "assistant", "content": text}] for text in "abc"]
    source = prefix + (
        "def f(prompts, completions, topic, completion_ids, trainer_state, **kwargs):\n"
        f"    assert (prompts, completions, topic) == ([{prompt!r}] * 3, {completions!r}, [5] * 3)\n"
        "    assert (completion_ids, trainer_state.global_step) == ([[1, 2]] * 3, 7)\n"
        "    return [1, 0.5, 0]\n"
    )
    assert scores(tmp_path, "r.py:f", "ab", "c", source=source, problem=problem) == [1, 0.5, 0]


@pytest.mark.parametrize(
    "source",
    [
        "import numpy\ndef compute_score(solution_str, ground_truth): return numpy.bool_(solution_str == ground_truth)",
        "def compute_score(data_sources, solution_strs, ground_truths, extra_infos):\n"
        "    return [a == b for a, b in zip(solution_strs, ground_truths)]",
        "import asyncio\nasync def same(a, b): return a == b\n"
        + VERL
        + "    return asyncio.run(same(solution_str, ground_truth))",
        "import os\nwanted = open(os.path.dirname(__file__) + '/gold.txt').read()\n"
        + VERL
        + "    return solution_str == wanted",
        "from helper import compute_score",
    ],
)
def test_other_usual_ways_to_write_one(tmp_path, source):
    write(tmp_path / "gold.txt", "4"), write(tmp_path / "helper.py", TRL + "    return [c == '4' for c in completions]")
    assert scores(tmp_path, "r.py", "45", source=source) == [1, 0]


def test_rewards_combine_by_weight_and_none_leaves_one_out(tmp_path):
    source = TRL + "    return [None if c == 'x' else 2 for c in completions]"
    grades = graded(tmp_path, "[exact, r.py: {weight: -0.25, name: own}]", "4x", source=source)
    assert [(each.parts, each.fault) for each in grades] == [((1, -0.5), None), ((0, 0), None)]
    details = [{name: x for name, x in each.details.items() if name.startswith("rewards/")} for each in grades]
    assert details == [{"rewards/exact": 1, "rewards/own": 2}, {"rewards/exact": 0}]
    assert scores(tmp_path, "r.py", "4x") == [2, "error"]


@pytest.mark.parametrize(
    ("action", "fault", "message"),
    [
        ("1 / 0", "error", "ZeroDivisionError: division by zero (r.py, line 4)"),
        ("return float('nan')", "error", "returned nan"),
        ("return '1'", "error", "returned '1'"),
        ("return None", "error", "returned None"),
        ("return {'reward': 1}", "error", "a dict with `score`"),
        ("sys.exit(3)", "error", "SystemExit"),
        ("os.abort()", "error", "signal 6"),
        ("input()", "error", "EOFError"),
        ("time.sleep(1000)", "timeout", "no result in 3 s"),
    ],
)
def test_a_fault_is_counted_and_never_pays(tmp_path, action, fault, message):
    source = (
        f"import os, sys, time\n{VERL}    if solution_str == 'x':\n        {action}\n    return int(solution_str) - 1"
    )
    grades = graded(tmp_path, "[r.py: {seconds: 3}]", "x02", "x2", source=source)
    assert [(each.score, each.fault) for each in grades] == [(-1, fault), (-1, None), (1, None), (0, fault), (1, None)]
    assert message in grades[0].message


def test_async_calls_run_together_and_one_that_hangs_spares_the_others(tmp_path):
    source = (
        f"import asyncio\nmeeting = asyncio.Barrier(2)\nasync {VERL}"
        "    await (asyncio.sleep(1000) if solution_str == 'x' else meeting.wait())\n    return 1"
    )
    assert scores(tmp_path, "[r.py: {seconds: 2}]", "axb", source=source) == [1, "timeout", 1]


def test_a_fault_in_a_batch_costs_only_its_group(tmp_path):
    source = TRL + "    return [int(c) for c in completions]"
    assert scores(tmp_path, "r.py", "12", "x3", "4", source=source) == [1, 2, "error", "error", 4]
    assert "a list of 2 scores" in graded(tmp_path, "r.py", "12", source=TRL + "    return [1]")[0].message


def test_frequent_faults_stop_the_grading_at_once_with_the_first(tmp_path):
    with (
        grader_of(tmp_path, "r.py", VERL + "    raise KeyError(solution_str)") as grader,
        pytest.raises(RewardError, match=r"^3 of 3 .* compute_score: KeyError: 'a'"),
    ):
        grader.grade([[Attempt(PROBLEM, text) for text in "abcdefgh"]], max_faults=2)
    assert [tolerance(*each) for each in [(0.2, 1000, 8), (0.2, 16, 8), (0.2, 8, 8), (1, 8, 8)]] == [200, 8, 7, 8]


def test_what_a_function_starts_ends_with_it(tmp_path):
    source = f"import subprocess\n{VERL}    return subprocess.Popen(['sleep', '1000']).pid"
    with grader_of(tmp_path, "r.py", source) as grader:
        child = psutil.Process(int(grader.grade([[Attempt(PROBLEM, "")]])[0][0].score))
    assert wait_for(lambda: is_gone(child))


def test_evaluation_takes_acc_where_there_is_one(tmp_path):
    with grader_of(tmp_path, "r.py", VERL + "    return {'score': -1, 'acc': False}") as grader:
        attempts = [[Attempt(replace(PROBLEM), "")]]
        assert [each.grade(attempts)[0][0].score for each in (grader, grader.for_evaluation(grader._rewards))] == [
            -1,
            0,
        ]


@pytest.mark.parametrize(
    ("spec", "source", "message"),
    [
        ("maths", "", "Did you mean 'math'"),
        ("r.py:scor", "def score(completions): pass", "Did you mean 'score'"),
        ("rr.py", " ", "Did you mean .*r.py"),
        ("r.py", "def compute_score(:", "SyntaxError"),
        ("r.py", "import absent\n" + TRL + "    pass", r"No module named 'absent' \(r.py, line 1\)"),
        (
            "r.py",
            "def compute_score(answer): pass",
            r"takes \(answer\) \(r.py, line 1\). It must have verl's signature",
        ),
        ("[r.py: {arguments: {k: 1}}]", VERL + "    pass", "no argument 'k'"),
        ("absent.module:f", "", "nor an installed module"),
        ("[pattern: {regex: '('}]", "", "not a valid regular expression"),
        ("[pattern]", "", "regex: must be given"),
        ("[format, format: {regex: a}]", "", "two rewards are called 'format'"),
        ("[math: {weight: 0}]", "", "a weight other than 0"),
        ("[{format: null, weight: 2}]", "", "one key"),
    ],
)
def test_a_reward_that_cannot_run_is_refused(tmp_path, spec, source, message):
    with pytest.raises(InputError, match=message):
        graded(tmp_path, spec, "a", source=source)


def test_a_function_from_an_installed_module(tmp_path, monkeypatch):
    write(tmp_path / "my_rewards" / "__init__.py", ""), write(tmp_path / "my_rewards" / "a.py", TRL + "    return [3]")
    monkeypatch.syspath_prepend(tmp_path)
    assert scores(tmp_path, "my_rewards.a:compute_score", "a") == [3]


def test_the_id_follows_a_functions_code_and_every_column_that_it_may_read(tmp_path):
    def run_id(folder, source=VERL + "    return 1", rewards="r.py", **more):
        (
            write(tmp_path / folder / "r.py", source),
            write_rows(tmp_path / folder / "a.jsonl", [row | more for row in sums(9)]),
        )
        return (
            setup_of(plan_of(tmp_path / folder, f"base: {{rewards: {rewards}, data.train: a.jsonl}}\n{ONE_ARM}"))
            .job(0)
            .run_id
        )

    assert run_id("a") == run_id("b", source="# A comment.\n" + VERL + "    return 1")
    others = [
        run_id("c", source=VERL + "    return 2"),
        run_id("d", hint=1),
        run_id("e", rewards="[r.py: {weight: 2}]"),
    ]
    assert len({run_id("a"), *others}) == 4
    assert run_id("f", rewards="math", hint=1) == run_id("g", rewards="math", hint=2) == run_id("h", rewards="task")


def test_the_id_follows_which_of_two_like_rows_a_function_gets(tmp_path):
    write(tmp_path / "r.py", VERL + "    return 1")
    write_rows(tmp_path / "a.jsonl", [row | {"extra_info": {"hint": hint}} for row in sums(9) for hint in "ab"])
    arms = "arms: {a: {}, b: {data.train.where: {extra_info.hint: b}}}"
    assert (
        len(
            plan_of(
                tmp_path, f"base: {{rewards: r.py, data: {{train: a.jsonl, eval: {{task: puzzle}}}}}}\n{arms}", seeds=1
            ).jobs
        )
        == 2
    )


def test_arms_with_other_rewards_are_evaluated_alike(tmp_path):
    arms = {"plain": {"rewards": [{"exact": {"weight": 0}}, "format"]}, "other": {"rewards": ["format"]}}
    plan = plan_of(tmp_path, json.dumps({"arms": arms}))
    assert {str(reward) for setup in plan.setups.values() for reward in setup.config.eval.rewards} == {"exact"}
    with pytest.raises(InputError, match="evaluated differently"):
        plan_of(tmp_path, "arms: {a: {}, b: {eval.rewards: format}}")


def test_decoupled_rewards_would_cancel_weights(tmp_path):
    assert not plan_of(tmp_path, ONE_ARM, "recipe=gdpo", "rewards=[task, format]").manifest.traps
    with pytest.raises(InputError, match="would cancel the weights"):
        plan_of(tmp_path, ONE_ARM, "recipe=gdpo", "rewards=[task, format: {weight: 0.1}]")
