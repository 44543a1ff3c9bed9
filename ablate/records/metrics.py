"""The names of the metrics that a run records. docs/records.md says what each one means."""

from collections.abc import Mapping

TRAINING = (
    "reward/raw",
    "reward/raw_std",
    "reward/shaped",
    "reward/shaped_std",
    "response/length",
    "response/truncated",
    "groups/no_signal",
    "grader/errors",
    "grader/timeouts",
    "tokens/generated",
    "tokens/discarded",
    "tokens/total",
    "policy/entropy",
    "policy/ratio",
    "policy/kl",
    "policy/sampler_gap",
    "clip/upper",
    "clip/lower",
    "update/loss",
    "update/grad_norm",
    "update/norm",
    "update/lr",
    "update/empty",
    *(f"time/{phase}" for phase in ("sample", "grade", "score", "update", "step")),
)
"""The metrics recorded for every recipe. A mean over tokens is omitted at steps that have no such tokens."""
EVALUATION = ("accuracy", "length", "truncated", "grader_errors", "grader_timeouts")
OVERLONG = "prompts/overlong_"
"""A prefix, followed by the name of a split. It is recorded at step 0, and only if there are overlong prompts."""
SAMPLER_GAP = "policy/sampler_gap"
REFERENCE_KL = "policy/ref_kl"


def pass_at_ks(samples: int) -> list[int]:
    """The k for which pass@k is recorded: the powers of two, and the number of samples."""
    return sorted({2**power for power in range(samples.bit_length())} | {samples})


def overlong_notes(first_metrics: Mapping[str, float], treatment: str) -> list[str]:
    action = "removed" if treatment == "filter" else f"truncated ({treatment})"
    return [
        f"data.{name.removeprefix(OVERLONG)}: {action} {count:.0f} overlong prompts."
        for name, count in first_metrics.items()
        if name.startswith(OVERLONG)
    ]
