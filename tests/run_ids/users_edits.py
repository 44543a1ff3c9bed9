"""A user's plug-in and reward file, and edits to them. Each edit is a list of (old text, new text)."""

from textwrap import dedent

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
    "optional import": [top("try:\n    import yaml\nexcept ImportError:\n    yaml = None")],
    "logger's level": [
        top("import logging, os\nmy_logger = logging.getLogger('a')\nmy_logger.setLevel(os.getenv('L', 'WARN'))")
    ],
    "message that looks at a tensor": [('"too short"', 'f"too short: {inputs.lengths.size()}"')],
    "parameter named like a method of pydantic's": [field("json_width: int = 7"), ("/ 7", "/ self.json_width")],
    "new factor of 1 in an assignment": [field("scale: float = 1.0"), before_return("size = size * self.scale")],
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
    "parameter of the user's own type": (
        [
            top("import pydantic\nclass Ramp(pydantic.BaseModel, frozen=True):\n    def at(self):\n        return 3"),
            field("ramp: 'Ramp' = pydantic.Field(default={}, validate_default=True)"),
            ("/ 7", "/ self.ramp.at()"),
        ],
        ("return 3", "return 4"),
    ),
    "method defined outside": (
        [field("k: int = 3\n    f = f"), top("def f(t):\n    return t.k"), ("/ 7", "/ self.f()")],
        ("= 3", "= 4"),
    ),
    "property made from a lambda": (
        [field("k: int = 3\n    f = property(lambda t: t.k)"), ("/ 7", "/ self.f")],
        ("= 3", "= 4"),
    ),
    "decorator that reads self": (
        [
            top("def d(f):\n    return lambda t, x: t.k * f(t, x)"),
            field("k: int = 3"),
            ("    def term", "    @d\n    def term"),
        ],
        ("= 3", "= 4"),
    ),
    "subclasses that register": (
        [
            top("T = []\nclass A:\n    def __init_subclass__(cls):\n        T.append(cls)\nclass B(A):\n    k = 3"),
            ("/ 7", "/ T[0].k"),
        ],
        ("k = 3", "k = 4"),
    ),
    "one name in two files": (
        [top("def make():\n    return 3\nW = make()"), ("def unused", "W = shift()\ndef unused"), ("/ 7", "/ W")],
        ("/ W", "/ helper.W"),
    ),
    "factor of 1 on a mask": (
        [field("w: float = 1.0"), before_return("size = (size > 0) + (size > -1)")],
        ("(size > 0)", "self.w * (size > 0)"),
    ),
    "factor of 1 that copies": (
        [field("w: float = 1.0"), before_return("other = size\n        other -= 1")],
        ("other = size", "other = size * self.w"),
    ),
    "variable that outlives the return": (
        [
            top("def counter(n):\n    def f():\n        nonlocal n\n        return n + 1\n    return f"),
            before_return("f = counter(1); size = size * f() * f()"),
        ],
        ("return n + 1", "n = n + 1; return n"),
    ),
    "print that uses up an iterator": (
        [before_return("it = iter([1, 2]); print(it); size = size * sum(it)")],
        ("print(it)", "print(list(it))"),
    ),
    "print that raises inside try": (
        [before_return("try: print('a'); size = 0 * size\n        except KeyError: pass")],
        ("print('a')", "print({}['a'])"),
    ),
    "traceback that is read": (
        [
            top(
                "from traceback import format_exc\n"
                "def f():\n    try: raise KeyError('abc')\n    except KeyError: return len(format_exc())"
            ),
            ("/ 7", "/ f()"),
        ],
        ("'abc'", "'abcd'"),
    ),
    "validator that fills a private attribute": (
        [
            top("import pydantic"),
            field(
                "_k: int = 1\n    @pydantic.model_validator(mode='after')\n    def _v(self):\n        return self._f()"
            ),
            field("def _f(self):\n        self._k = 3\n        return self"),
            ("/ 7", "/ self._k"),
        ],
        ("= 3", "= 4"),
    ),
    "default that is a lambda": (
        [top("def f(x, key=lambda x: 3):\n    return key(x)"), ("/ 7", "/ f(0)")],
        (": 3", ": 4"),
    ),
    "very long chain of calls": (
        [
            top("def f0(): return 3\n" + "".join(f"def f{n + 1}(): return f{n}()\n" for n in range(300))),
            ("/ 7", "/ f300()"),
        ],
        ("return 3\n", "return 4\n"),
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
