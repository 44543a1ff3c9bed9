"""The plan's power, the pilot, and seeds that are added by hand."""

import json

import pytest
from scipy import stats

from ablate.api import report
from ablate.launch.execute import Executor
from ablate.spec.spec import load_spec
from ablate.sweep.stages import Stages
from support import TWO_ARMS, cli, store_run, write


class MadeUp:
    """A launcher whose runs have the scores of `score(has a trick, seed)`."""

    def __init__(self, out, score):
        self.out, self.score, self.batches = out, score, []

    def check(self, job):
        pass

    def run(self, jobs, deadline):
        self.batches.append(len(jobs))
        for job in jobs:
            score = self.score(bool(job.config.tricks), job.seed)
            store_run(self.out, job.run_id, {step: {"eval/accuracy": score * (step > 0)} for step in range(0, 51, 10)})
            yield [], job.run_id


def follow(folder, text, score, **options):
    course = Stages(load_spec(str(write(folder / "sweep.yaml", text + TWO_ARMS)), **options), folder)
    launcher = MadeUp(folder, score)
    return report(course.follow(Executor([course.plan()], launcher, folder)), folder), launcher.batches


def test_the_plan_gives_the_power_from_a_stated_spread_or_from_cached_runs(tmp_path):
    def power(more=""):
        sweep = write(tmp_path / "plan.yaml", f"{more}seeds: 6\nmargin: 0.05\n{TWO_ARMS}")
        return json.loads(cli("plan", sweep, "--json", "--out", tmp_path).stdout)["power"]

    assert power() is None
    follow(tmp_path, "seeds: 3\n", lambda trick, seed: 0.3 + 0.4 * trick + 0.02 * seed)
    cached, stated = power(), power("spread: 0.04\n")
    # (2.228 + 0.879) x 0.02 x sqrt(2 / 6), from a table of t with 10 degrees of freedom.
    assert (cached["spread"], cached["detectable_effect"]) == pytest.approx((0.02, 0.0359), abs=1e-4)
    assert stated["detectable_effect"] == pytest.approx(2 * cached["detectable_effect"])
    assert stated["chance_with_no_effect"] < 0.5 < 0.9 < cached["chance_with_no_effect"]
    assert "80% power to detect an effect of 0.0718" in cli("plan", tmp_path / "plan.yaml", "--out", tmp_path).stdout


@pytest.mark.parametrize(("spread", "count"), [(0.005, 3), (0.03, 9), (0.2, 12)])
def test_a_pilot_fixes_the_count_once_from_the_spread_alone(tmp_path, spread, count):
    text = "margin: 0.05\nseeds: {pilot: 3, max: 12}\n"
    for effect in (0, 0.3):
        (folder := tmp_path / str(effect)).mkdir()

        def score(trick, seed, effect=effect):
            return 0.2 + effect * trick + (spread * seed if seed < 3 else 0.03 * seed**2)  # Later seeds must not count.

        findings, batches = follow(folder, text, score)
        assert (findings.comparisons[0].n, sum(batches), batches[0]) == (count, 2 * count, 6)
        plain = stats.ttest_ind(*([score(trick, n) for n in range(count)] for trick in (1, 0)), equal_var=False)
        assert findings.comparisons[0].high - effect == pytest.approx(
            1.15 * (plain.confidence_interval().high - effect)
        )
        again, batches = follow(folder, text, score)
        assert (again.comparisons, batches) == (findings.comparisons, [])
        assert "seeds_added" not in [trap.kind for trap in again.traps]


def test_seeds_added_after_a_report_are_named_for_as_long_as_its_runs_are_used(tmp_path):
    def flagged(seeds):
        findings, _ = follow(tmp_path, "", lambda trick, seed: 0.5 + seed / 100, seeds=seeds)
        return sum(trap.kind == "seeds_added" for trap in findings.traps)

    assert [flagged(seeds) for seeds in (3, 3, 5, 5, 6, [20, 21, 22])] == [0, 0, 1, 1, 2, 0]
