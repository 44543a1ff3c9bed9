"""Edits to a user's plug-in or reward file, and what they do to run ids."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from run_ids.users_edits import ARITHMETIC, HARMLESS, HELPER, INDIRECT, REWARD, SWEEP, TRICK, before_return, field, top

from ablate.config.rewards import FunctionReward
from ablate.recipe.plugins import Plugin
from ablate.recipe.registry import Catalogue
from ablate.run_ids import code, ingredients
from support import plan_of, write


def run_id(folder, edits, *overrides):
    files = {"mine.py": TRICK, "helper.py": HELPER, "reward.py": REWARD}
    for old, new in edits:
        assert any(old in text for text in files.values()), old
        files = {name: text.replace(old, new) for name, text in files.items()}
    for name, text in files.items():
        write(folder / name, text)
    plan = plan_of(folder, SWEEP, *overrides)
    ((only, job),) = plan.jobs.items()
    return only, job.config.recipe().shape([0.5], torch.ones(1, 3), max_tokens=100).item()


@pytest.mark.parametrize("overrides", [[], ["tricks.bonus.coef=0.3"]], ids=["default", "set"])
@pytest.mark.parametrize("case", HARMLESS)
def test_a_harmless_edit_keeps_the_id_and_the_numbers(tmp_path, case, overrides):
    assert run_id(tmp_path, HARMLESS[case], *overrides) == run_id(tmp_path, [], *overrides)


@pytest.mark.parametrize("case", ARITHMETIC)
def test_an_edit_to_the_arithmetic_changes_the_id(tmp_path, case):
    assert run_id(tmp_path, ARITHMETIC[case])[0] != run_id(tmp_path, [])[0]


@pytest.mark.parametrize("case", INDIRECT)
def test_so_does_one_that_is_reached_indirectly(tmp_path, case):
    setting, edit = INDIRECT[case]
    (old_id, old_reward), (new_id, new_reward) = run_id(tmp_path, setting), run_id(tmp_path, [*setting, edit])
    assert old_reward != new_reward
    assert old_id != new_id


def test_the_ids_of_users_code_change_only_on_purpose(tmp_path):
    """Every plug-in's cache is lost when this fails."""
    cases = {"as it is": [], **{name: INDIRECT[name][0] for name in ("registry", "globals", "message that is read")}}
    pinned = json.loads(Path(__file__).with_name("pinned.json").read_text())["users_code"]
    assert {name: run_id(tmp_path, edits)[0] for name, edits in cases.items()} == pinned


def test_a_branch_counts_once_its_parameter_is_set(tmp_path):
    flag = HARMLESS["new flag"]
    ids = [run_id(tmp_path, edits, "tricks.bonus.flip=true")[0] for edits in (flag, [*flag, ("-size", "size / 2")])]
    assert len({*ids, run_id(tmp_path, flag)[0]}) == 3


def test_a_rewards_default_counts_unless_the_sweep_overrides_it(tmp_path):
    edits = HARMLESS["reward's new parameter"]
    assert run_id(tmp_path, [*edits, ("divisor=10", "divisor=5")])[0] != run_id(tmp_path, edits)[0]
    with_argument = f"rewards=[{tmp_path / 'reward.py'}: {{arguments: {{divisor: 2}}}}]"
    ignoring_it = run_id(tmp_path, edits[:1], with_argument)[0]
    assert ignoring_it != run_id(tmp_path, edits, with_argument)[0]


def test_handling_an_error_more_loudly_keeps_the_id(tmp_path):
    quiet = [before_return("try: size = size * 2\n        except ValueError: size = 0")]
    loud = [*quiet, ("ValueError: size", "ValueError as error: print(f'failed: {error}'); size")]
    assert run_id(tmp_path, loud) == run_id(tmp_path, quiet)


def test_a_base_class_from_a_library_may_read_any_parameter(tmp_path, monkeypatch):
    base = "from ablate import slots\nclass Base(slots.RewardTerm):\n    def width(self):\n        return self.k"
    monkeypatch.syspath_prepend(write(tmp_path / "site" / "shared_lab.py", base).parent)
    edits = [
        top("import shared_lab"),
        ("slots.RewardTerm", "shared_lab.Base"),
        field("k: int = 3"),
        ("/ 7", "/ self.width()"),
    ]
    assert run_id(tmp_path, edits)[0] != run_id(tmp_path, [*edits, ("= 3", "= 4")])[0]


def test_a_trl_reward_with_a_verl_reward_inside_keeps_all_of_its_body(tmp_path):
    body = (
        "(completions, answer=None):\n    def one(solution_str): return 1\n"
        "    if answer is None: return []\n    return [7]"
    )
    edits = [
        ("def other(completions, **columns):", f"def compute_score{body}\ndef other():"),
        ("def compute_score(data", "def old(data"),
    ]
    assert run_id(tmp_path, edits)[0] != run_id(tmp_path, [*edits, ("[7]", "[8]")])[0]


def test_a_reward_does_not_take_the_released_id_of_another_function_that_it_now_equals():
    source = "def loose(solution_str): return 1\ndef strict(solution_str): return 0"
    aliases = [code._reward_alias({"r": source}, call, {}) for call in ("loose", "strict")]

    def digests(text):
        reward = FunctionReward(path="r.py", call="loose", code=Plugin(module="r", sources={"r": text}))
        return code.of_function_reward(reward, aliases)

    assert digests(source) == aliases[0].file_digests != digests(source.replace("1", "0"))


ATOMS = st.sampled_from(["x", "y", "self.a", "self.b", "self.on", "0", "1", "2", "K"])
FORMS = [
    *(f"({{}} {op} {{}})" for op in ("+", "-", "*", "and", "or", "==", "<")),
    *("({} if self.on else {})", "(2 if not {} else {})", "f({}) + f(y, {})", "sum(x for x in [{}, {}])"),
]
EXPRESSIONS = st.recursive(
    ATOMS, lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner), max_leaves=3
)
STATEMENTS = ["x = {}", "y = {}", "x *= {}", "y -= {}", "if {}: return y", "if {}: x = y"]
BODIES = st.lists(st.builds(str.format, st.sampled_from(STATEMENTS), EXPRESSIONS), max_size=2)
PROGRAM = """
from ablate import slots
K = 1
def f(u, v=1):
    return 3 * u * v + v
class Own(slots.RewardTerm):
    name = "own"
    a: int = {a}
    b: int = {b}
    on: bool = {on}
    def term(self, inputs):
        x, y = inputs
        {body}
        return x
"""


@given(BODIES, st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.booleans(), BODIES), min_size=6, max_size=6))
def test_random_tricks_with_one_id_compute_the_same(shared_body, variants):
    results = {}
    for a, b, on, extra in [(1, 0, False, []), *variants]:
        source = PROGRAM.format(a=a, b=b, on=on, body="\n        ".join([*shared_body, *extra[:1]]))
        home = Plugin(module="mine", sources={"mine": source})
        trick = Catalogue([home]).tricks["own"]()
        result = [trick.term(point) for point in ((0, 0), (0, 3), (5, 0), (5, 7), (-2, 1))]
        assert results.setdefault(repr(ingredients._of_trick(trick, home, [])), result) == result
