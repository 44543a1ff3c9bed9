"""Which of a trainer's metrics mean the same as ours. docs/compare.md gives the small differences."""

import re
from collections.abc import Collection, Iterable
from itertools import accumulate, pairwise
from statistics import fmean

from ablate.records.metrics import CLIPPED_EITHER_WAY, TOKENS_WITH_PROMPTS
from ablate.trainer_logs.log import Log, Series


def _trl(*names: str) -> tuple[str, ...]:
    """TRL puts `train/` before the names in TensorBoard and W&B."""
    return tuple(prefix + name for name in names for prefix in ("", "train/"))


# verl's names come first, then TRL's, then OpenRLHF's where they differ. The first that a log has is used.
SAME_AS = {
    "reward/raw": ("critic/score/mean", *_trl("reward")),
    "response/length": (
        "response_length/mean",
        *_trl("completions/mean_length", "completion_length"),
        "train/response_length",
    ),
    "response/truncated": (
        "response_length/clip_ratio",
        *_trl("completions/clipped_ratio"),
        "train/response_clip_ratio",
    ),
    "groups/no_signal": _trl("frac_reward_zero_std"),
    "policy/entropy": ("actor/entropy", "actor/entropy_loss", *_trl("entropy"), "train/entropy_loss"),
    "policy/kl": ("actor/ppo_kl", "train/ppo_kl"),
    "policy/ref_kl": ("actor/kl_loss", "actor/reward_kl_penalty", *_trl("kl")),
    # verl's pg_clipfrac counts both bounds, and its pg_clipfrac_lower is the dual clip, not the lower bound.
    CLIPPED_EITHER_WAY: ("actor/pg_clipfrac", *_trl("clip_ratio/region_mean"), "train/ppo_clip_ratio"),
    "clip/upper": _trl("clip_ratio/high_mean"),
    "clip/lower": _trl("clip_ratio/low_mean"),
    "update/grad_norm": ("actor/grad_norm", *_trl("grad_norm")),
    "critic/explained_variance": ("critic/vf_explained_var",),
    "time/step": ("timing_s/step", *_trl("step_time")),
    "time/eval": ("timing_s/testing",),
    TOKENS_WITH_PROMPTS: _trl("num_tokens"),
}
# verl averages these as its loss_agg_mode says, which may be a sum over each response.
AVERAGED_LIKE_THE_LOSS = ("actor/entropy", "actor/entropy_loss", "actor/kl_loss")
# verl logs one of these if it generates responses that it does not train on. It does not count their tokens.
DISCARDS = ("train/num_gen_batches", "training/filter_groups/evicted_samples", "timing_s/gen_max")
BATCH_TOKENS, PROMPT_LENGTH, LONGEST, TURNS = (
    "perf/total_num_tokens",
    "prompt_length/mean",
    "response_length/max",
    "num_turns/max",
)
SOURCE_NAMES = frozenset(
    [*(name for names in SAME_AS.values() for name in names), *DISCARDS, BATCH_TOKENS, PROMPT_LENGTH, LONGEST, TURNS]
)
"""All that `in_our_names` reads."""
MIN_COVERAGE = 0.95

# From the most to the least likely score.
SCORE_PATTERNS = (
    r"val-core/.*/mean@\d+",
    r"(val|eval|test|validation)[/_].*(acc(uracy)?|pass@?1|test_score.*)|eval[/_](.*_)?reward|(.*[/_])?acc(uracy)?|score",
    r"val-core/.*|eval[/_]rewards/.*/mean",
    r"(?!val-aux)(val|eval|test|validation)[/_].*(acc|pass|score|reward|correct|success|win|loss).*",
    r"critic/(score|rewards)/mean|(train/)?(reward|rewards/.*/mean)",
)
NOT_A_SCORE = re.compile(r"std|[/_](min|max)$")


def in_our_names(log: Log) -> dict[str, Series]:
    """The log's training metrics under the names in docs/records.md. Any that it does not determine are left out."""
    is_per_token = log.settings.get("loss_agg_mode", "token-mean") == "token-mean"
    usable = {name: series for name, series in log.series.items() if is_per_token or name not in AVERAGED_LIKE_THE_LOSS}
    metrics = {
        ours: usable[name]
        for ours, names in SAME_AS.items()
        if (name := next(filter(usable.__contains__, names), None))
    }
    if "response/truncated" in metrics and (longest := usable.get(LONGEST)):
        # verl's v1 trainer reports the share that is as long as the batch's longest, even if that is below the limit.
        limit = max(longest.values())
        metrics["response/truncated"] = {
            step: share if longest.get(step, limit) == limit else 0.0
            for step, share in metrics["response/truncated"].items()
        }
    if "time/step" in metrics and not _running_total(metrics["time/step"]):
        del metrics["time/step"]  # The times of some of the steps would add up to too little.
    if "time/step" in metrics and "time/eval" in metrics:
        metrics["time/step"] = _without_evaluation(metrics["time/step"], metrics["time/eval"])
    return metrics if discards_responses(log) else metrics | _verl_tokens(log)


def non_finite_ends(names: Collection[str], metric: str) -> tuple[bool, bool]:
    """Whether the score, and whether the gradient, is among `names`, the metrics whose last value is not finite."""
    score, gradient = (
        any(name in names for name in (each, *SAME_AS.get(each, ()))) for each in (metric, "update/grad_norm")
    )
    return score, gradient


def discards_responses(log: Log) -> bool:
    return any(any(log.series.get(name, {}).values()) for name in DISCARDS)


def likely_scores(names: Iterable[str]) -> list[str]:
    """The metrics that look like a score, with those from held-out data first."""
    candidates = sorted({name for name in names if not NOT_A_SCORE.search(name)})
    return list(dict.fromkeys(name for each in SCORE_PATTERNS for name in candidates if re.fullmatch(each, name, re.I)))


def _verl_tokens(log: Log) -> dict[str, Series]:
    """verl counts prompts and responses together. The mean lengths give the responses' share."""
    batch, prompt, response = (
        log.series.get(name, {}) for name in (BATCH_TOKENS, PROMPT_LENGTH, "response_length/mean")
    )
    tokens = {TOKENS_WITH_PROMPTS: _running_total(batch)}
    if max(log.series.get(TURNS, {}).values(), default=0) <= 2:  # With more turns, a response includes tools' output.
        tokens["tokens/generated"] = generated = {
            step: count * response[step] / (prompt[step] + response[step])
            for step, count in batch.items()
            if step in response and prompt.get(step, 0) > 0 <= response[step]
        }
        tokens["tokens/total"] = _running_total(generated)
    return {name: series for name, series in tokens.items() if series}


def _running_total(per_step: Series) -> Series:
    """Empty unless nearly every step is there. One that is missing counts as much as the next."""
    if len(per_step) < 2 or len(per_step) < MIN_COVERAGE * max(per_step):
        return {}
    amounts = (per_step[step] * (step - previous) for previous, step in pairwise([0, *per_step]))
    return dict(zip(per_step, accumulate(amounts), strict=True))


def _without_evaluation(steps: Series, evaluations: Series) -> Series:
    """Older releases of verl time the evaluation as part of its step, which shows in how long those steps take."""
    with_it = [seconds for step, seconds in steps.items() if step in evaluations]
    others = [seconds for step, seconds in steps.items() if step not in evaluations]
    if not with_it or not others or fmean(with_it) - fmean(others) < fmean(evaluations.values()) / 2:
        return steps
    return {step: max(seconds - evaluations.get(step, 0), 0) for step, seconds in steps.items()}
