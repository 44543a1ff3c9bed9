"""User-defined reward functions, called with verl's or TRL's signature."""

import asyncio
import inspect
import math
import re
import traceback
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any

from ablate.config.rewards import FunctionReward
from ablate.errors import InputError
from ablate.rewards.marks import Attempt, Mark, Scorer, failure, timeout
from ablate.tables.table import inside

CONCURRENT_CALLS = 64
MAX_EXTRAS = 20
VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
SIGNATURE_HELP = (
    "It must have verl's signature, f(data_source, solution_str, ground_truth, extra_info), or TRL's, "
    "f(prompts, completions, **columns)."
)


def scorer(reward: FunctionReward) -> Scorer:
    assert reward.code
    function: Any = getattr(reward.code.load(), reward.call, None)
    if not callable(function) or inspect.isclass(function):
        raise InputError(f"{reward.path} has no function {reward.call!r}.")
    caller = _Caller(function, reward)
    names = caller.names
    if "solution_str" in names:
        return Scorer(caller.score_each, CONCURRENT_CALLS if caller.is_async else 1)
    if "solution_strs" in names:
        return Scorer(partial(caller.score_batch, _verl_batch_arguments), None)
    if "completions" in names or "completion_ids" in names:
        return Scorer(partial(caller.score_batch, _trl_arguments), None)
    raise InputError(f"{reward.call} takes ({', '.join(names)}). {SIGNATURE_HELP}")


class _Caller:
    def __init__(self, function: Callable[..., Any], reward: FunctionReward) -> None:
        self._function = function
        self._reward = reward
        # One loop for the whole run, because async clients stay bound to their loop.
        self._loop = asyncio.new_event_loop()
        parameters = inspect.signature(function).parameters
        self.names = list(parameters)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if not self._takes_kwargs and (unknown_names := [name for name in reward.arguments if name not in parameters]):
            raise InputError(f"{reward.call} has no argument {unknown_names[0]!r}.")

    def score_each(self, attempts: list[Attempt]) -> list[Mark]:
        async def score_with_timeout(attempt: Attempt) -> Mark:
            task = asyncio.ensure_future(self._call(_verl_arguments(attempt)))
            if not (await asyncio.wait([task], timeout=self._reward.seconds))[0]:
                task.cancel()
                return timeout(self._reward.seconds)
            return self._failure_mark(error) if (error := task.exception()) else _mark(task.result(), optional=False)

        async def score_all() -> list[Mark]:
            return await asyncio.gather(*map(score_with_timeout, attempts))

        if self.is_async:
            return self._loop.run_until_complete(score_all())
        try:
            return [_mark(self._call_and_wait(_verl_arguments(attempt)), optional=False) for attempt in attempts]
        except (Exception, SystemExit) as error:
            return [self._failure_mark(error)] * len(attempts)

    def score_batch(self, arguments: Callable[[list[Attempt]], dict[str, Any]], attempts: list[Attempt]) -> list[Mark]:
        try:
            scores = self._call_and_wait(arguments(attempts))
            if isinstance(scores, str | Mapping) or not hasattr(scores, "__len__") or len(scores) != len(attempts):
                raise ValueError(f"it must return a list of {len(attempts)} scores, but returned {scores!r:.80}")
            return [_mark(score, optional=arguments is _trl_arguments) for score in scores]
        except (Exception, SystemExit) as error:
            return [self._failure_mark(error)] * len(attempts)

    def _start(self, available: dict[str, Any]) -> Any:
        accepted = {name: value for name, value in available.items() if self._takes_kwargs or name in self.names}
        return self._function(**accepted | self._reward.arguments)

    async def _call(self, available: dict[str, Any]) -> Any:
        return await self._start(available)

    def _call_and_wait(self, available: dict[str, Any]) -> Any:
        """Call the function and wait for its result.

        A synchronous function runs outside the event loop, so that it can start a loop of its own.
        """
        result = self._start(available)
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def _failure_mark(self, error: BaseException) -> Mark:
        user_files = [f"{name}.py" for name in (self._reward.code and self._reward.code.sources) or ()]
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in user_files]
        return failure(error, f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else "")


def _verl_arguments(attempt: Attempt) -> dict[str, Any]:
    problem = deepcopy(attempt.problem)  # A group's responses share one problem, and the function may mutate it.
    truth = problem.answer if problem.task else problem.truth
    source, extra = (inside(problem.row, [name]) for name in ("data_source", "extra_info"))
    return dict(zip(VERL_ARGUMENTS, (source or problem.task, attempt.response, truth, extra or {}), strict=True))


def _verl_batch_arguments(attempts: list[Attempt]) -> dict[str, Any]:
    calls = list(map(_verl_arguments, attempts))
    return {f"{name}s": [call[name] for call in calls] for name in VERL_ARGUMENTS}


def _trl_arguments(attempts: list[Attempt]) -> dict[str, Any]:
    problems = [attempt.problem for attempt in attempts]
    rows = [{"answer": problem.answer} if problem.task else problem.row for problem in problems]
    names = dict.fromkeys(name for row in rows for name in row if name not in ("prompt", "completion"))
    prompts = [
        [{"role": role, "content": text} for role, text in problem.messages] or problem.question for problem in problems
    ]
    completions = [
        [{"role": "assistant", "content": attempt.response}] if attempt.problem.messages else attempt.response
        for attempt in attempts
    ]
    state = SimpleNamespace(global_step=attempts[0].step)
    trl_values = prompts, completions, [list(attempt.ids) for attempt in attempts], state, _ignore, _ignore
    return {name: [row.get(name) for row in rows] for name in names} | dict(zip(TRL_ARGUMENTS, trl_values, strict=True))


def _ignore(*_: Any, **__: Any) -> None:
    """Stands in for TRL's logging callbacks."""


def _mark(result: Any, *, optional: bool) -> Mark:
    if result is None and optional:
        return Mark(None)
    parts = result if isinstance(result, Mapping) else {"score": result}
    if (score := _number(parts.get("score"))) is None:
        return failure(
            ValueError(f"it must return a finite number or a dict with `score`, but returned {result!r:.80}")
        )
    extras = {re.sub(r"[^\w.-]+", "_", str(key)): _number(value) for key, value in parts.items() if key != "score"}
    numeric_extras = [(key, value) for key, value in extras.items() if value is not None]
    return Mark(score, dict(sorted(numeric_extras, key=lambda item: item[0] != "acc")[:MAX_EXTRAS]))


def _number(value: Any) -> float | None:
    try:
        number = float(value) if hasattr(value, "__float__") else math.nan
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if abs(number) < 1e30 else None
