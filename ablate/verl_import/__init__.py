"""Turns a verl config into a sweep. docs/import-verl.md says what maps to what."""

from collections.abc import Sequence

from ablate.verl_import import algorithm, rewards, training, workload
from ablate.verl_import.command import read_command
from ablate.verl_import.conversion import Conversion
from ablate.verl_import.validation import check_sweep


def convert(arguments: Sequence[str]) -> Conversion:
    """Raises one `InputError` that names every key that is refused."""
    conversion = Conversion(read_command(arguments))
    workload.translate(conversion)
    training.translate(conversion)
    algorithm.translate(conversion)
    rewards.translate(conversion)
    conversion.classify_remaining_keys()
    check_sweep(conversion)
    conversion.raise_refusals()
    return conversion
