"""How well does the screen rank the effects that whole runs measure? This trains 264 lab runs, unless they are cached.

python benchmarks/screen_check.py OUT
"""

import json
import subprocess
import sys
from pathlib import Path

from scipy import stats

SWEEP = Path(__file__).with_name("catalogue.yaml")
LARGE_EFFECT = 0.03


def ablate(command, *arguments):
    command = [sys.executable, "-m", "ablate", command, SWEEP, *arguments, "--out", sys.argv[1], "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


effects = {comparison["arm"]: comparison for comparison in ablate("run")["comparisons"]}
for seed in range(3):
    ranking = [row for row in ablate("screen", "--seeds", f"[{seed}]")["ranking"] if not row["own_rollout"]]
    sizes = [abs(effects[row["arm"]]["effect"]) for row in ranking]
    correlation = stats.spearmanr([row["shift"] for row in ranking], sizes)
    large = [rank for rank, size in enumerate(sizes, 1) if size >= LARGE_EFFECT]
    print(
        f"Seed {seed}: over {len(ranking)} arms, Spearman's correlation is {correlation.statistic:.2f} "
        f"(p = {correlation.pvalue:.1g}). The effects of {LARGE_EFFECT} or more have the ranks {large}."
    )
    for row in ranking if seed == 0 else ():
        print(
            "| `{arm}` | {shift:.1%} | {effect:+.3f} ({low:+.3f} to {high:+.3f}) |".format(**effects[row["arm"]] | row)
        )
