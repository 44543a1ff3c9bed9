"""Edits to a user's plug-in or reward file, and what they do to run ids."""

from textwrap import dedent

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ablate.recipe.plugins import Plugin
from ablate.recipe.registry import Catalogue
from ablate.run_ids import ingredients
from support import plan_of, write

TRICK = '''
import math
from ablate import slots
import helper

RATE = 0.5

def squash(x, power=2):
    return x.tanh() ** power

class Bonus(slots.RewardTerm):
    """Adds a bonus."""

    name = "bonus"
    coef: float = 0.1

    def term(self, inputs):
        if inputs.max_tokens < 0:
            raise ValueError("too short")
        size = squash(inputs.lengths / 7)
        return self.coef * size * RATE + helper.shift()
'''
HELPER = "def shift():\n    return 1\n\ndef unused():\n    return 2\n"
REWARD = """
import re
WORD = re.compile("a+")

def compute_score(data_source, solution_str, ground_truth, extra_info):
    if not solution_str:
        raise ValueError("empty")
    count = len(WORD.findall(solution_str))
    return count / 10

def other(completions, **columns):
    return [1 for _ in completions]
"""
SWEEP = "seeds: 1\nplugins: [mine.py]\narms: {a: {tricks: [bonus], rewards: [task, reward.py]}}\n"
FIELD, RETURN, CLASS = "    coef: float = 0.1\n", "        return self.coef", "class Bonus"
OTHER = (
    "class Other(slots.RewardTerm):\n    name = 'other'\n    def term(self, inputs):\n        return inputs.rewards\n"
)


def field(text):
    return FIELD, f"{FIELD}    {text}\n"


def before_return(text):
    return RETURN, f"        {text}\n{RETURN}"


def top(text):
    return CLASS, f"{dedent(text)}\n{CLASS}"


HARMLESS = {
    "docstring": [("Adds a", "Gives a")],
    "imports added and removed": [("import math", "import os.path\nfrom typing import Any")],
    "import renamed": [("import helper", "from helper import shift as offset"), ("helper.shift", "offset")],
    "import moved into the method": [("import helper\n", ""), before_return("import helper")],
    "slot imported directly": [("ablate import slots", "ablate.slots import RewardTerm"), ("slots.Reward", "Reward")],
    "import for type checking": [top("import typing\nif typing.TYPE_CHECKING:\n    from torch import Tensor")],
    "annotations": [
        ("(self, inputs)", "(self, inputs: 'Inputs') -> 'T'"),
        ("size =", "size: 'T' ="),
        ("RATE =", "RATE: float ="),
    ],
    "error message": [("too short", "max_tokens is negative")],
    "error message in a variable": [
        ('raise ValueError("too short")', 'text = f"{inputs.max_tokens}"; raise ValueError(text)')
    ],
    "print": [before_return("print(f'{size.mean().item():.2f}')")],
    "logging": [top("import logging\nlogger = logging.getLogger(__name__)"), before_return("logger.info('%s', size)")],
    **{
        f"{name} added": [
            field(f"def {name}(self, x):\n        return self._why() if self.coef > 1 else None"),
            field("def _why(self):\n        return 'too large.'"),
        ]
        for name in ("caution", "clash", "idle", "misfit", "redundant")
    },
    "bounds and a validator": [
        ("import math", "from pydantic import Field, model_validator"),
        field("@model_validator(mode='after')\n    def _ok(self):\n        assert self.coef < 9\n        return self"),
        ("= 0.1", "= Field(default=0.1, gt=0)"),
    ],
    "new parameter, unused": [field("spare: int | None = None")],
    "new parameter for a constant": [field("rate: float = 0.5"), ("* RATE", "* self.rate")],
    "new parameter for a literal": [field("width: int = 7"), ("/ 7", "/ self.width")],
    "new parameter for a helper's": [field("power: int = 2"), ("/ 7)", "/ 7, power=self.power)")],
    "new factor of 1": [field("scale: float = 1.0"), ("return self.coef", "return self.scale * self.coef")],
    "new term of 0": [field("offset: float = 0.0"), before_return("size += self.offset")],
    "new flag": [field("flip: bool = False"), before_return("if self.flip:\n            size = -size")],
    "new option": [field("cap: float | None = None"), before_return("size = size if self.cap is None else size % 2")],
    "new mode": [field("mode: str = 'a'"), before_return("if self.mode in ('b', 'c'):\n            return size")],
    "new step after the result": [
        field("flip: bool = False"),
        ("return self.coef", "bonus = self.coef"),
        (
            "helper.shift()\n",
            "helper.shift()\n        if self.flip:\n            bonus = -bonus\n        return bonus\n",
        ),
    ],
    "another trick": [top(OTHER)],
    "another trick with a helper": [top("import re\nWORD = re.compile('x')\ndef f():\n    return WORD\n" + OTHER)],
    "a recipe": [top("RECIPES = {'mine': ['bonus']}")],
    "a main block": [top("if __name__ == '__main__':\n    squash(3)")],
    "unused function beside it": [("return 2", "return 3")],
    "class and variable renamed": [(CLASS, "class Extra"), ("size", "amount")],
    "reward's message": [('"empty"', '"the response is empty"')],
    "reward's annotations": [("extra_info):", "extra_info: dict) -> float:")],
    "reward's new parameter": [("extra_info):", "extra_info, divisor=10):"), ("count / 10", "count / divisor")],
    "another reward in its file": [("[1 for", "[2 for")],
}
ARITHMETIC = {
    "operator": [("size * RATE", "size / RATE")],
    "order of operations": [("RATE + helper.shift()", "(RATE + helper.shift())")],
    "literal": [("/ 7", "/ 8")],
    "constant": [("RATE = 0.5", "RATE = 0.6")],
    "default": [("= 0.1", "= 0.2")],
    "helper": [("tanh", "sigmoid")],
    "helper's default": [("power=2", "power=3")],
    "helper's argument": [("/ 7)", "/ 7, 3)")],
    "file beside it": [("return 1", "return 5")],
    "import of something else": [("import helper", "from helper import unused as shift"), ("helper.shift", "shift")],
    "slot": [("RewardTerm", "RewardTransform"), ("def term", "def transform")],
    "condition of an error": [("< 0", "< 99")],
    "state": [field("def first_state(self):\n        return {'a': 1.0}")],
    "new factor other than 1": [field("scale: float = 2.0"), ("return self.coef", "return self.scale * self.coef")],
    "new divisor on the left": [field("one: float = 1.0"), before_return("size = self.one / size")],
    "new flag that is on": [field("flip: bool = True"), before_return("if self.flip:\n            size = -size")],
    "constant rebound": [top("RATE = 0.7")],
    "constant rebound by a function": [top("def f():\n    global RATE\n    RATE = 1\nf()")],
    "helper patched": [top("helper.shift = helper.unused")],
    "method patched": [("helper.shift()\n", "helper.shift()\nBonus.term = lambda self, inputs: inputs.rewards\n")],
    "print with a side effect": [before_return("print(size.mul_(2))")],
    "reward": [("count / 10", "count / 11")],
    "reward's pattern": [('"a+"', '"b+"')],
    "reward's arguments swapped": [("solution_str, ground_truth", "ground_truth, solution_str")],
}
# Code in which the first edit hides what the second one changes.
INDIRECT = {
    "private method": ([field("def _f(self):\n        return 3"), ("/ 7", "/ self._f()")], ("return 3", "return 4")),
    "advisory method that is called": (
        [field("def idle(self, workload):\n        return 0"), ("/ 7", "/ (7 + self.idle(0))")],
        ("return 0", "return 4"),
    ),
    "base class": (
        [
            top("class Base(slots.RewardTerm):\n    k: int = 3"),
            ("Bonus(slots.RewardTerm", "Bonus(Base"),
            ("/ 7", "/ self.k"),
        ],
        ("k: int = 3", "k: int = 4"),
    ),
    "self passed on": ([field("k: int = 3"), top("def f(t):\n    return t.k"), ("/ 7", "/ f(self)")], ("= 3", "= 4")),
    "getattr": ([field("k: int = 3"), ("/ 7", "/ getattr(self, 'k')")], ("= 3", "= 4")),
    "model_dump": ([field("k: int = 3"), ("/ 7", "/ self.model_dump()['k']")], ("= 3", "= 4")),
    "list parameter": ([field("k: list[int] = [3]"), ("/ 7", "/ self.k[0]")], ("[3]", "[4]")),
    "table filled later": ([top("T = {}\nT['a'] = 3"), ("/ 7", "/ T['a']")], ("= 3", "= 4")),
    "table filled by a call": ([top("T = [1]\nX = T.append(3)"), ("/ 7", "/ T[-1]")], ("(3)", "(4)")),
    "table read earlier or later": (
        [top("T = [1]\nT.append(3)\nK = T[-1]"), ("/ 7", "/ K")],
        ("T.append(3)\nK = T[-1]", "K = T[-1]\nT.append(3)"),
    ),
    "registry": (
        [top("T = []\ndef add(f):\n    T.append(f)\n@add\ndef f():\n    return 3"), ("/ 7", "/ T[0]()")],
        ("return 3", "return 4"),
    ),
    "globals": ([top("def f():\n    return 3"), ("/ 7", "/ globals()['f']()")], ("return 3", "return 4")),
    "module as a value": ([("helper.shift()", "getattr(helper, 'unused')()")], ("return 2", "return 4")),
    "star import": ([("import helper", "from helper import *"), ("helper.shift", "shift")], ("return 1", "return 4")),
    "class made by a function": (
        [
            top("def make(k):\n    class Base(slots.RewardTerm):\n        j: int = k\n    return Base"),
            ("Bonus(slots.RewardTerm", "Bonus(make(3)"),
            ("/ 7", "/ self.j"),
        ],
        ("make(3)", "make(4)"),
    ),
    "name in a comprehension": (
        [top("K = [3]"), ("/ 7", "/ sum(K for K in K)")],
        ("K = [3]", "K = [4]"),
    ),
    "message that is read": (
        [
            top("def f():\n    try:\n        raise KeyError('abc')\n    except KeyError as e: return len(str(e))"),
            ("/ 7", "/ f()"),
        ],
        ("'abc'", "'abcd'"),
    ),
    "annotation of a pydantic model": (
        [top("import pydantic\nclass M(pydantic.BaseModel):\n    x: int"), ("/ 7", "/ len(str(M(x='3').x))")],
        ("x: int", "x: float"),
    ),
}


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
