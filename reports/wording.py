"""Puts verdicts into words, for both the HTML report and the terminal."""

import math
import re
from collections import Counter

from ablate.analysis.claims import Check, CheckedClaim, Effect
from ablate.analysis.findings import Findings
from ablate.analysis.power import MAX_SEEDS
from ablate.analysis.verdicts import Comparison, Tested
from ablate.records.manifest import Criterion, label_in

ABSENT = "n/a"
MAX_EXCERPT_LENGTH = 4000
MAX_SENTENCES = 4
CLAUSES = {
    "helps": "{arm} does better than {baseline}",
    "hurts": "{arm} does worse than {baseline}",
    "equivalent": "{arm} and {baseline} differ by less than the margin of {margin}",
    "inconclusive": "These runs cannot tell whether {arm} does better or worse than {baseline}",
}


def number(value: float | None, *, signed: bool = False) -> str:
    """Three decimals, or two significant digits where three decimals would show 0."""
    if value is None:
        return ABSENT
    sign = "+" if signed else ""
    return f"{value:{sign}.2g}" if value and abs(value) < 0.0005 else f"{value:{sign}.3f}"


def interval(comparison: Tested | Effect) -> str:
    if comparison.low is None:
        return ABSENT
    return f"{number(comparison.low, signed=True)} to {number(comparison.high, signed=True)}"


def p_value(p: float | None) -> str:
    # Rounded down, so that a p just under 0.05 is never shown as 0.050.
    return ABSENT if p is None else "<0.001" if p < 0.001 else f"{math.floor(p * 1000 + 1e-9) / 1000:.3f}"


def label(comparison: Tested | Check | CheckedClaim) -> str:
    return comparison.verdict + (" (provisional)" if comparison.provisional else "")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def tally(comparisons: list[Comparison]) -> str:
    counts: Counter[str] = Counter(each.verdict for each in comparisons)
    parts = [f"{counts[verdict]} {verdict}" for verdict in CLAUSES if counts[verdict]]
    return counted(len(comparisons), "comparison") + (f": {', '.join(parts)}" if parts else "")


def file_name(*parts: str) -> str:
    return re.sub(r"\W+", "_", " ".join(parts).lower()).strip("_")[:100]


def excerpt(text: str) -> str:
    """Shorten a long response to its start and its end, which usually contains the answer."""
    half, omitted = MAX_EXCERPT_LENGTH // 2, len(text) - MAX_EXCERPT_LENGTH
    return text if omitted <= 0 else f"{text[:half]}\n[{omitted:,} characters omitted]\n{text[-half:]}"


def main_effects_and_interactions(findings: Findings) -> list[str]:
    """Sentences that state the significant main effects, and what the interaction tests found."""
    sentences = [
        f"Averaged over the other factors, {label_in(main_effect.factor, main_effect.cell)} {main_effect.verdict}: "
        f"the effect is {number(main_effect.effect, signed=True)} (95% interval {interval(main_effect)})."
        for main_effect in findings.main_effects
        if main_effect.verdict in ("helps", "hurts")
    ][:MAX_SENTENCES]
    differing = [interaction for interaction in findings.interactions if interaction.verdict == "differs"]
    sentences += [
        f"The effect of {label_in(interaction.arm, interaction.cell)} depends on {interaction.by}: the difference "
        f"({' minus '.join(interaction.levels)}) is {number(interaction.effect, signed=True)} "
        f"(95% interval {interval(interaction)})."
        for interaction in differing[:MAX_SENTENCES]
    ]
    if len(differing) > MAX_SENTENCES:
        sentences.append(
            f"{len(differing) - MAX_SENTENCES} more interactions are significant. The report's tables list them."
        )
    if findings.interactions and not differing:
        keys = " or ".join(dict.fromkeys(interaction.by for interaction in findings.interactions))
        all_same = all(interaction.verdict == "same" for interaction in findings.interactions)
        sentences.append(
            f"Each effect stays the same, to within the margin, when {keys} changes."
            if all_same
            else f"These runs neither show nor rule out that an effect depends on the value of {keys}."
        )
    return sentences


def answer(comparison: Comparison, criterion: Criterion) -> str:
    clause = CLAUSES[comparison.verdict].format(
        arm=comparison.arm, baseline=comparison.baseline, margin=criterion.margin
    )
    if comparison.effect is None:
        return f"{clause}."
    interval_text = "" if comparison.low is None else f" (95% interval {interval(comparison)})"
    return f"{clause}. The effect on {criterion.metric} is {number(comparison.effect, signed=True)}{interval_text}."


def caveats(comparison: Comparison, criterion: Criterion) -> list[str]:
    notes = []
    if comparison.low is None or comparison.high is None:
        too_few_seeds = min(comparison.n, comparison.n_baseline) < 2
        reason = "an arm has fewer than two seeds" if too_few_seeds else "the scores do not vary"
        notes.append(f"No test is possible, because {reason}.")
    elif comparison.verdict == "equivalent" and max(-comparison.low, comparison.high) >= (criterion.margin or 0):
        notes.append(
            "The 95% interval extends past the margin, but equivalence is decided by two one-sided tests, and both "
            "passed."
        )
    elif comparison.verdict == "inconclusive":
        if comparison.low > 0 or comparison.high < 0:
            notes.append(
                "The unadjusted interval excludes 0, but the verdict is corrected for multiple comparisons, and the "
                f"corrected p-value is {p_value(comparison.p_adjusted)}."
            )
        notes.append(
            f"About {comparison.seeds_needed} seeds per arm would give an 80% chance of a conclusive verdict."
            if comparison.seeds_needed
            else f"Even {MAX_SEEDS} seeds per arm would not give an 80% chance of a conclusive verdict. "
            "Set a margin, or widen it."
        )
    if comparison.collapse_rate or comparison.collapse_rate_baseline:
        notes.append(
            f"{comparison.collapse_rate or 0:.0%} of the {comparison.arm} runs and "
            f"{comparison.collapse_rate_baseline or 0:.0%} of the {comparison.baseline} runs diverged. "
            f"Without those runs the effect is {number(comparison.effect_without_collapsed, signed=True)}."
        )
    if comparison.provisional:
        notes.append(
            "This verdict is provisional, because some runs have no score: they failed, are still pending, or never "
            "recorded the metric."
        )
    return notes
