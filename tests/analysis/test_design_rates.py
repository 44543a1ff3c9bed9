"""Error rates and costs of each design. Run as a script, this prints the tables in docs/fewer-runs.md."""

import pytest
from simulation import collapsing, design, noisier, normal, simulate

MARGIN = 2.27  # The lab's margin of 0.05, in units of its std over seeds of 0.022.
CORRELATION = 0.35  # Between the lab's runs that share a seed.
LOOKS = "seeds: {looks: [3, 4, 5, 6, 8]}"
DESIGNS = {
    "5 fixed seeds, 4 arms": ("seeds: 5", {}, {}),
    "2 seeds against 8, 1 arm": ("seeds: 8", {"arms": 1}, {"counts": (8, 2)}),
    "2 seeds against 16, 4 arms": ("seeds: 16", {}, {"counts": (16, 2)}),
    "8 seeds against 3, 4 arms": ("seeds: 8", {}, {"counts": (3, 8)}),
    "Looks at 3, 4, 5, 6 and 8, 1 arm": (LOOKS, {"arms": 1}, {}),
    "Looks at 3, 4, 5, 6 and 8, 4 arms": (LOOKS, {}, {}),
    "Fractional, 4 factors": ("", {"kind": "fractional"}, {}),
    "Fractional, 7 factors": ("", {"kind": "fractional", "arms": 7}, {}),
    "Branch, 5 seeds, 4 arms": ("seeds: 5\nbranch_at: 25", {}, {"correlation": 0.7}),
    "1 seed, `baseline_seeds: 8`, 1 arm": ("seeds: 1\nbaseline_seeds: 8", {"arms": 1}, {}),
    "1 seed, `baseline_seeds: 8`, 4 arms": ("seeds: 1\nbaseline_seeds: 8", {}, {}),
    "1 seed, the right `spread`, 4 arms": ("seeds: 1\nspread: 1", {}, {}),
}


def rates(name, effects=0.0, margin=None, *, sweeps, **options):
    keys, shape, own_options = DESIGNS[name]
    keys += f"\nmargin: {margin}" if margin else ""
    return simulate(design(keys, **shape), effects, sweeps=sweeps, **own_options | options)


@pytest.mark.parametrize("name", DESIGNS)
def test_false_verdicts_stay_within_five_percent(name):
    sweeps = 600 if "Looks" in name else 1500
    slack = 2.5 * (0.05 * 0.95 / sweeps) ** 0.5
    without_effect = rates(name, sweeps=sweeps)
    assert 0 < without_effect.any_difference < 0.05 + slack
    assert without_effect.covered > 0.95 - slack
    assert 0 < rates(name, 4, margin=4, sweeps=sweeps).any_equivalent < 0.05 + slack


def test_a_factorial_with_a_shared_baseline_keeps_the_rate_too():
    assert simulate(design("seeds: 1\nbaseline_seeds: 8", kind="factorial"), sweeps=300).any_difference < 0.06


@pytest.mark.parametrize("effect", [0, MARGIN])
def test_an_arm_that_stops_for_one_kind_of_verdict_does_not_ease_the_other_kind(effect):
    outcome = simulate(design(f"margin: {MARGIN}\n{LOOKS}", 7), effect, sweeps=400)
    assert outcome.any_difference + outcome.any_equivalent < 0.05


def test_looks_and_fractions_reach_as_many_verdicts_with_fewer_runs():
    def outcome(keys, **shape):
        return simulate(design(f"margin: {MARGIN}\n{keys}", **shape), sweeps=300, correlation=CORRELATION)

    fixed, looks, fraction = outcome("seeds: 6"), outcome(LOOKS), outcome("", kind="fractional")
    assert min(looks.conclusive, fraction.conclusive) > fixed.conclusive > 0.5
    assert fraction.runs == 16 < looks.runs < 0.85 * fixed.runs


def _print_row(*cells):
    print(f"| {' | '.join(x if isinstance(x, str) else f'{x:.1%}' for x in cells)} |", flush=True)


def _print_tables(sweeps):
    for name in DESIGNS:
        arms = DESIGNS[name][1].get("arms", 4)
        mixed = ([0, MARGIN] * 4)[:arms]
        _print_row(
            name,
            rates(name, margin=MARGIN, sweeps=sweeps).any_difference,
            rates(name, MARGIN, margin=MARGIN, sweeps=sweeps).any_equivalent,
            rates(name, mixed, margin=MARGIN, sweeps=sweeps).any_false_verdict if arms > 1 else "",
        )
    print()
    broken = {
        "noisier baseline": {"draws": (noisier, normal)},
        "noisier arms": {"draws": (normal, noisier)},
        "collapsing arms": {"draws": (normal, collapsing)},
    }
    for name in [list(DESIGNS)[n] for n in (0, 2, 5, 10, 11)]:
        _print_row(name, *(rates(name, sweeps=sweeps, **options).any_difference for options in broken.values()))
    print()
    costs = [("seeds: 6", {}), ("seeds: 7", {}), ("seeds: 8", {}), (LOOKS, {}), ("seeds: 1\nbaseline_seeds: 8", {})]
    costs += [("seeds: 1\nspread: 1", {}), ("", {"kind": "fractional"})]
    costs += [(keys, {"arms": 7}) for keys in ("seeds: 6", "seeds: 7", LOOKS)] + [
        ("", {"kind": "fractional", "arms": 7})
    ]
    for keys, shape in costs:
        text = design(f"margin: {MARGIN}\n{keys}", **shape)
        results = [simulate(text, n * MARGIN, sweeps=sweeps // 5, correlation=CORRELATION) for n in range(3)]
        _print_row(repr((keys, shape)), *(f"{x.conclusive:.0%} from {x.runs:.0f}" for x in results))
    looks = simulate(design(f"margin: {MARGIN}\n{LOOKS}"), MARGIN, sweeps=sweeps // 5, correlation=CORRELATION)
    print(f"\nUnder looks, an effect of one margin is estimated as {looks.estimate / MARGIN:.2f} margins.")
    for arms in (4, 7):
        text = design(f"margin: {MARGIN}", arms, "fractional")
        print(f"{arms} factors with an interaction: {simulate(text, sweeps=sweeps // 5, interaction=1).conclusive:.0%}")


if __name__ == "__main__":
    _print_tables(10_000)
