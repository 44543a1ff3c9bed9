"""The traps of comparing optimizers, and of settings that the chosen optimizer or schedule does not read."""

from collections.abc import Collection, Iterator, Sequence

from ablate import lab
from ablate.config import TrainConfig
from ablate.planning.preference_traps import LEARNING_RATE, listed
from ablate.planning.setups import AnySetup, Setup
from ablate.planning.stages import ancestors, root_path
from ablate.records.manifest import Difference
from ablate.spec.spec import Spec

CHOICES = ("train.optimizer", "train.schedule")


def optimizer_traps(
    arms: Collection[Setup], comparisons: Sequence[tuple[Setup, Setup]], varied: Collection[str]
) -> Iterator[tuple[str, str, str]]:
    """Yield the arm, kind and message of each trap. `varied` has the keys that a search or the cells vary."""
    yield from _unread_settings(arms, varied)
    with_one_rate = [
        (arm, baseline)
        for arm, baseline in comparisons
        if _step_scale(arm.config.train) != _step_scale(baseline.config.train)
        and arm.config.train.lr == baseline.config.train.lr
    ]
    if with_one_rate and LEARNING_RATE not in varied:
        yield (
            "",
            "shared_learning_rate",
            f"Unlike optimizers share one learning rate: {listed(with_one_rate)}. The same rate gives each a step of "
            f"another size, so the verdict may only show which one this value suits. Use `tune` to choose "
            f"{LEARNING_RATE} for each arm.",
        )


def borrowed_rate_notes(spec: Spec, arms: Sequence[Setup]) -> Iterator[str]:
    """The lab's models train at rates far too high for a pretrained model, and `lab` is the default profile."""
    searched = spec.space.dimensions if spec.space else {}
    stages = [stage.setup for arm in arms for stage in ancestors(arm).values()]
    for setup, chosen_keys in [*((arm, searched) for arm in arms), *((stage, {}) for stage in stages)]:
        if setup.model.lab_name or not _profile_has_a_lab_model(spec, setup):
            continue
        for key in setup.config.learning_rate_keys():
            if key in setup.draft.from_profile and key not in chosen_keys:
                yield (
                    f"Warning: {root_path(setup)} trains with {key}={setup.draft.value(key):g}, which the profile "
                    f"{spec.profile.name} chose for its own tiny models. Set {key}, or choose another profile."
                )


def comes_with_choice(change: Difference, setup: AnySetup, other: AnySetup) -> bool:
    """Whether only one of the two reads the key, so that it is part of the change of optimizer or schedule."""
    return any(isinstance(each, Setup) and change.key in each.config.train.unread_keys() for each in (setup, other))


def _profile_has_a_lab_model(spec: Spec, setup: Setup) -> bool:
    layers = spec.profile.layers({key: setting.value for key, setting in setup.draft.conditions.items()})
    paths = [layer.settings["model.path"].value for layer in layers if "model.path" in layer.settings]
    return bool(paths) and paths[-1].startswith(lab.PREFIX)


def _unread_settings(arms: Collection[Setup], varied: Collection[str]) -> Iterator[tuple[str, str, str]]:
    """Settings that act in no arm. One that an arm only inherits may be meant for another arm, cell or trial."""
    written = [(arm, key, arm.draft.settings[key].origin) for arm in arms for key in arm.draft.settings]
    seen = {(key, origin) for arm, key, origin in written if key not in arm.config.train.unread_keys()}
    for arm, key, origin in written:
        if (key, origin) in seen or key in arm.draft.from_profile:
            continue
        seen.add((key, origin))
        if (chooser := arm.config.train.unread_keys()[key]) not in varied:
            yield arm.arm, "inert", f"{key} has no effect with {chooser}={arm.draft.value(chooser)}, and is ignored."


def _step_scale(train: TrainConfig) -> tuple[str, float]:
    """SGD's momentum m lengthens its steps by up to 1 / (1 - m). Muon normalises its own."""
    return train.optimizer, train.effective_momentum if train.optimizer == "sgd" else 0
