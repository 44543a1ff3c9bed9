"""Addition in plain English, which a pretrained model of 135M parameters can learn in minutes."""

import re
from random import Random

from ablate.tasks.problem import Problem

DEFAULT_SIZE = 2
SIZES = range(1, 13)
_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")


def draw(rng: Random, size: int) -> Problem:
    """Generate a sum of two `size`-digit numbers. At size 1, the first has two digits so that there are enough sums."""
    first, second = (rng.randrange(10 ** (digits - 1), 10**digits) for digits in (max(size, 2), size))
    return Problem(f"What is {first} + {second}?", str(first + second), "arithmetic")


def is_solved(problem: Problem, response: str) -> bool:
    """Check that the last number in the response is the sum. Evaluating expressions would reward echoing the prompt."""
    numbers = _NUMBER.findall(response)
    return bool(numbers) and float(numbers[-1].replace(",", "")) == int(problem.answer)
