"""Supporting evidence for the report: diagnostics, scores by benchmark, and sample responses."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ablate.analysis.contrasts import difference
from ablate.analysis.runs import Run, by_arm, mean_of
from ablate.records.diagnostics import pool
from ablate.records.run_folder import RunFolder

TOKENS_SHOWN = 20
QUESTIONS_SHOWN = 3
ROWS_SEARCHED = 200


def diagnostics(runs: list[Run], out: Path) -> list[dict[str, Any]]:
    """The diagnostics of each arm in each cell, pooled over steps and seeds."""
    entries = []
    for arm_runs in (arm_runs for arms in by_arm(run for run in runs if run.ended) for arm_runs in arms.values()):
        if run_diagnostics := list(filter(None, (RunFolder(out, run.id).read("diagnostics") for run in arm_runs))):
            pooled, variant = pool(run_diagnostics), arm_runs[0].variant
            pooled["clipped"] = {
                bound: [{"id": id_, "token": text, "count": count} for id_, text, count in tokens[:TOKENS_SHOWN]]
                for bound, tokens in pooled["clipped"].items()
            }
            pooled["probabilities"] = [count / sum(pooled["probabilities"]) for count in pooled["probabilities"]]
            entries.append({"arm": variant.arm, "cell": variant.cell, **pooled})
    return entries


def benchmarks(runs: list[Run], baseline: str) -> list[dict[str, Any]]:
    """Each arm's scores and effect on accuracy on each evaluation set, not corrected for multiple comparisons."""
    entries = []
    for arms in by_arm(runs):
        for arm, arm_runs in arms.items():
            variant, names = arm_runs[0].variant, {name for run in arm_runs for name in run.metrics.columns}
            for prefix in sorted(
                name[:-8] for name in names if name.startswith("eval/") and name.endswith("/accuracy")
            ):
                largest_k = max(
                    (int(name.partition("@")[2]) for name in names if name.startswith(f"{prefix}pass@")), default=1
                )
                suffixes = {"accuracy": "accuracy", "pass_at_k": f"pass@{largest_k}", "length": "length"}
                scores = {
                    key: mean_of(run.score_of(prefix + suffix) for run in arm_runs) for key, suffix in suffixes.items()
                }
                baseline_runs = [] if arm == baseline else arms[variant.against or baseline]
                accuracy = partial(Run.score_of, metric=f"{prefix}accuracy")
                effect = difference(arm_runs, baseline_runs, score=accuracy).summary()
                label = {"arm": arm, "cell": variant.cell, "set": prefix[5:-1] or None, "k": largest_k}
                entries.append(label | scores | effect)
    return entries


def samples(runs: list[Run], out: Path) -> list[dict[str, Any]]:
    """Each arm's first response to each of the first questions, from its first run that stored responses."""
    entries: dict[tuple[str, str], dict[str, Any]] = {}
    for arm_runs in (arm_runs for arms in by_arm(run for run in runs if run.ended) for arm_runs in arms.values()):
        responses_by_run = (RunFolder(out, run.id).rows("responses", ROWS_SEARCHED) for run in arm_runs)
        first_responses: dict[str, dict[str, Any]] = {}
        for row in next(filter(None, responses_by_run), []):
            first_responses.setdefault(row["question"], row)
        variant = arm_runs[0].variant
        for question, row in islice(first_responses.items(), QUESTIONS_SHOWN):
            new_entry = {"cell": variant.cell, "question": question, "answer": row["answer"], "responses": {}}
            entries.setdefault((repr(variant.cell), question), new_entry)["responses"][variant.arm] = row
    return list(entries.values())
