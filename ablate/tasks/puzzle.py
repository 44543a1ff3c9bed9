"""The lab's puzzle: put + or - between the numbers so that the running total ends at 0.

One answer to the prompt `3 1 2 ?` is `3 + 1 4 - 2 2 ; 3 - 1 2 - 2 0`. Attempts are separated by `;`, each shows every
running total, and only the last one counts. Totals stay between 0 and 60, and each number is one token.
"""

from collections.abc import Sequence
from random import Random

from ablate.tasks.problem import Problem

LARGEST_NUMBER = 12
LARGEST_TOTAL = 60
WORDS = (*map(str, range(LARGEST_TOTAL + 1)), "+", "-", "?", ";")
DEFAULT_SIZE = 5
SIZES = range(3, 13)


def draw(rng: Random, size: int) -> Problem:
    """Generate a solvable puzzle with `size` numbers."""
    while True:
        numbers = [rng.randint(1, LARGEST_NUMBER) for _ in range(size - 1)]
        last_number = int(random_attempt(rng, numbers)[-1])
        if 1 <= last_number <= LARGEST_NUMBER:
            return Problem(" ".join(map(str, [*numbers, last_number])) + " ?", "0", "puzzle")


def numbers_of(problem: Problem) -> list[int]:
    return [int(word) for word in problem.question.split()[:-1]]


def random_attempt(rng: Random, numbers: Sequence[int]) -> list[str]:
    """Return the tokens of one valid attempt with random signs."""
    total = numbers[0]
    words = [str(total)]
    for number in numbers[1:]:
        add = total < number or (total + number <= LARGEST_TOTAL and rng.random() < 0.5)
        total += number if add else -number
        words += ["+" if add else "-", str(number), str(total)]
    return words


def is_solved(problem: Problem, response: str) -> bool:
    """Recompute the last attempt: it must use the prompt's numbers in order, add up, and end at 0."""
    total, *rest = numbers_of(problem)
    words = response.rpartition(";")[2].split()
    if len(words) != 1 + 3 * len(rest) or words[0] != str(total):
        return False
    for number, sign, written_number, written_total in zip(rest, words[1::3], words[2::3], words[3::3], strict=True):
        total += number if sign == "+" else -number
        if sign not in ("+", "-") or total < 0 or (written_number, written_total) != (str(number), str(total)):
            return False
    return total == 0
