"""Looks against eight fixed seeds on real runs: the arms of catalogue.yaml, four at a time in the file's order.

python benchmarks/looks_check.py OUT   (it shares its 264 lab runs with screen_check.py)
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import yaml

import ablate

catalogue = yaml.safe_load(Path(__file__).with_name("catalogue.yaml").read_text())
baseline, *arms = catalogue["arms"].items()
pairs = Counter()
with tempfile.TemporaryDirectory() as folder:
    for start in range(0, len(arms), 4):
        results = []
        for name, seeds in (("fixed", 8), ("looks", {"looks": [3, 4, 5, 6, 8]})):
            keys = {"name": f"{name}-{start}", "arms": dict([baseline, *arms[start : start + 4]]), "seeds": seeds}
            (sweep := Path(folder, "sweep.yaml")).write_text(yaml.safe_dump(catalogue | keys, sort_keys=False))
            results.append(ablate.run(sweep, out=sys.argv[1]))
        verdicts = list(zip(*(result.comparisons["verdict"] for result in results), strict=True))
        pairs.update(verdicts)
        same = sum(fixed == looks for fixed, looks in verdicts)
        print(f"{len(results[1].runs)} runs instead of {len(results[0].runs)}, with {same} of 4 verdicts the same.")
for (fixed, looks), count in pairs.most_common():
    print(f"{count} arms are {fixed} with fixed seeds and {looks} with looks.")
