"""The traps that can be known before anything runs. Each gives its evidence and what to do."""

import re
from collections.abc import Iterator
from typing import Any

from ablate.planning.setups import Setup, differences
from ablate.recipe.trick import Trick
from ablate.spec.settings import RELATIVE_KEY, REWARD_KEYS, SOURCE_KEYS, TRICK, Layer
from ablate.spec.spec import Spec

Found = Iterator[tuple[str, str]]
UNHASHED = ("log.", "train.checkpoint", "train.keep_", "train.max_reward_errors", "rollout.gpu_memory")


def foreseen_traps(spec: Spec, arms: dict[str, Setup], cell: Layer) -> Iterator[tuple[str, str, str]]:
    """Arm, kind and message, in one cell."""
    earlier: dict[str, Setup] = {}
    awaits_search = bool(spec.space) and not spec.searches
    for name in dict.fromkeys((spec.baseline, *arms)):
        setup, arm = arms[name], spec.arms[name]
        found = [*_tricks(setup), *_cell(setup, cell)]
        found += _failed_trials(spec, setup)
        if name == spec.baseline:
            found += _data(setup, spec)
        elif not arm.generated:
            found += _confounded(setup, arms[spec.baseline], spec)
        twin = earlier.setdefault(repr(_essence(setup)), setup)
        if twin is not setup and arm.role == "arm" and not awaits_search:
            found += _sameness(setup, twin)
        yield from ((name, kind, message) for kind, message in found)


def redundant(setup: Setup) -> dict[str, str]:
    """The tricks that change nothing, and why."""
    return {trick.name: reason for trick, others in _each(setup) if (reason := trick.redundant(others))}


def inert(setup: Setup) -> dict[str, str]:
    """The tricks that will never act on this workload, and why."""
    return {trick.name: reason for trick, _ in _each(setup) if (reason := trick.idle(setup.config.workload()))}


def _each(setup: Setup) -> list[tuple[Trick, tuple[Trick, ...]]]:
    tricks = setup.draft.tricks().values()
    return [(trick, tuple(other for other in tricks if other is not trick)) for trick in tricks]


def _essence(setup: Setup) -> dict[str, Any]:
    idle = redundant(setup)
    return setup.ingredients | {"tricks": {key: x for key, x in setup.ingredients["tricks"].items() if key not in idle}}


def _sameness(setup: Setup, twin: Setup) -> Found:
    if setup.ingredients == twin.ingredients:
        yield "identical", f"This arm is the same as {twin.arm}, and shares its runs. Give it a trick or a setting."
        return
    reasons = " ".join(f"Of {name}, {reason}" for name, reason in (redundant(twin) | redundant(setup)).items())
    yield "same_algorithm", f"This arm is the same algorithm as {twin.arm}. {reasons} Keep it only as a control."


def _tricks(setup: Setup) -> Found:
    for trick, others in _each(setup):
        has_its_parts = "components" in trick.needs and len(setup.config.rewards) > 1
        if not has_its_parts and (reason := trick.caution(others)):
            yield "misleading", f"With {trick.name}, {reason}"
    for name, reason in inert(setup).items():
        yield "inert", f"{name} cannot act: {reason}"


def _failed_trials(spec: Spec, setup: Setup) -> Found:
    own = [search for search in spec.searches if (search.arm, search.cell) == (setup.arm, setup.cell)]
    if failed := [trial for search in own for trial in search.trials if trial.state == "failed"]:
        yield (
            "failed_trials",
            f"{len(failed)} of its trials failed, so it had less of the budget. The first: {failed[0].reason} To try "
            "them again, delete optuna.log in the sweep's folder. The other trials' runs stay cached.",
        )


def _cell(setup: Setup, cell: Layer) -> Found:
    for key, setting in (cell.conditions | cell.settings).items():
        stands = key == RELATIVE_KEY and setup.draft.origin(key) is setting.origin  # Though 50% has become a count.
        if not stands and key not in (*SOURCE_KEYS, *REWARD_KEYS) and (used := setup.draft.value(key)) != setting.value:
            yield "mislabelled", f"The cell says {key}={setting.value}, but the arm or the command line sets {used}."


def _confounded(setup: Setup, baseline: Setup, spec: Spec) -> Found:
    """A written arm that changes several things, of which its name leaves some out."""
    words = re.sub(r"[^a-z0-9]+", "_", f"_{setup.arm}_".lower())
    searched = spec.space.dimensions if spec.space else ()
    changed = [each for each in differences(setup, baseline) if not each.key.startswith((*UNHASHED, *searched))]
    unnamed = [each for each in changed if f"_{each.key.rpartition('.')[2]}_" not in words]
    tricks = [each for each in changed if each.key.startswith(TRICK)]
    # A condition is a model or a data set. The settings that its profile ties to it are not.
    settings = [each for each in unnamed if not each.key.startswith((TRICK, "model.", *SOURCE_KEYS))]
    hidden = settings if len(changed) > 1 else []
    is_recipe = any(f"_{name}_" in words for name in spec.base.known.recipes)
    if not is_recipe and any(each not in unnamed for each in tricks):
        # A trick that is added may have to push another out.
        hidden += [each for each in tricks if each in unnamed and each.arm is not None]
    if hidden:
        yield (
            "confounded",
            f"It differs from {baseline.arm} in more than its name says: {'; '.join(map(str, hidden))}. Any of the "
            "changes could cause the effect. Give each its own arm, or name them all.",
        )


def _data(setup: Setup, spec: Spec) -> Found:
    dataset, criterion = setup.dataset, spec.criterion
    if dataset.overlap:
        yield (
            "overlap",
            f"{dataset.overlap} evaluation problems are also in data.train. They are not trained on, but reworded "
            "copies would be. Check where the two sets come from.",
        )
    sizes: dict[str, float] = {f"eval/{name}": len(problems) for name, problems in dataset.eval.items()}
    sizes |= {
        "eval": len(sizes) ** 2 / sum(1 / size for size in sizes.values())
    }  # As many as a mean of means is worth.
    prefix, _, score = criterion.metric.rpartition("/")
    if criterion.margin and prefix in sizes and score.startswith(("accuracy", "pass@")):
        error, enough = 0.5 / sizes[prefix] ** 0.5, (0.5 / criterion.margin) ** 2
        if error > criterion.margin:
            yield (
                "few_problems",
                f"On {sizes[prefix]:.0f} problems an accuracy has a standard error of up to {error:.3f}, which is more "
                f"than the margin, so the verdict may not hold on others like them. Evaluate on {enough:,.0f} or more.",
            )
