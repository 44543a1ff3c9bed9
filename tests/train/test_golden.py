"""Cached runs are reused as long as their id stands, so the numbers must not change under one id.

After a change on purpose, raise NUMERICS_VERSION and run `python -m train.test_golden` in tests/. It records only the
cases whose version or trick code differs.

Most cases replay fixed rollouts, so that they cover many tricks cheaply. The case `whole run` mocks nothing: it
samples, grades, refills, trains and evaluates.
"""

import json
import tempfile
from pathlib import Path

import pytest
from replay import replayed
from tiny_models import EOS, LAB_MODEL, train_here

from ablate.digests import short_hash
from ablate.recipe.registry import Catalogue
from ablate.run_ids import ingredients
from ablate.seeds import derive_seed
from ablate.spec.yaml_nodes import load_argument
from ablate.train.models import load_model
from ablate.train.sampling.sampler import TorchSampler
from ablate.train.types import Request, Sampling
from support import ROUNDING_SENSITIVE, numbers

GOLDEN = Path(__file__).with_name("golden.json")
SETTINGS = [
    "train.lr=2e-4",
    "train.critic_lr=1e-3",
    "train.warmup=2",
    "train.weight_decay=0.1",
    "rollout.temperature=0.9",
]
CASES = {
    "vanilla": "",
    "grpo": "grpo",
    "dapo": "dapo",
    "ppo": "ppo, kl_reward: {coef: 0.1, target: 1, horizon: 20}",
    "remax": "remax",
    "selectors": "lite_ppo, high_entropy_tokens, clip_cov: {share: 0.1}, kl_cov: {share: 0.1}, entropy_bonus, cispo",
    "gdpo": "gdpo, overlong_penalty, overlong_filter, prompt_level_loss, sequence_ratio, soft_gate, truncated_is",
    "control": "random_reward, leave_one_out, constant_length_loss, dual_clip",
    "whole run": "dapo, kl_loss",
}
WHOLE_RUN = ["kind=aligned", "data.train={task: puzzle, size: 4}", "train.steps=3", "rollout.max_tokens=40"]
METRICS = ("update/loss", "update/grad_norm", "update/norm", "policy/entropy", "policy/ratio", "critic/loss")


def code_of(case):
    recipe = Catalogue().compose(load_argument("tricks", f"[{CASES.get(case, '')}]").to_python())
    tricks = [ingredients._of_trick(trick, None, []) for trick in recipe]
    return short_hash([ingredients.NUMERICS_VERSION, [trick.name for trick in recipe], tricks])


def measure(case, folder):
    if case == "sampling":
        request = Request((12, 2, 4, 5, 5, 63), tuple(derive_seed(0, "rollout", n) for n in range(4)))
        (group,) = TorchSampler(load_model(LAB_MODEL), [EOS]).sample([request], Sampling(20, 0.9, 20, 0.95))
        return {f"logp {n}": sum(completion.logp) for n, completion in enumerate(group)}
    if case == "whole run":
        outcome, run = train_here(folder, f"tricks=[{CASES[case]}]", *SETTINGS, *WHOLE_RUN)
        assert outcome.status == "finished"
        steps = [{name: step[name] for name in step if name not in ROUNDING_SENSITIVE} for step in numbers(run)]
        return {f"{name} {n}": value for n, step in enumerate(steps) for name, value in step.items()}
    steps = numbers(replayed(folder, f"tricks=[{CASES[case]}]", *SETTINGS))
    return {f"{name} {n}": step[name] for n, step in enumerate(steps) for name in METRICS if name in step}


@pytest.mark.parametrize("case", [*CASES, "sampling"])
def test_the_numbers_change_only_with_their_version(tmp_path, case):
    stored = json.loads(GOLDEN.read_text())[case]
    assert code_of(case) == stored["code"], "The version or a trick has changed. Record the case again."
    measured = measure(case, tmp_path)  # It may hold metrics that were added since.
    assert {name: measured[name] for name in stored["numbers"]} == pytest.approx(stored["numbers"], rel=2e-4, abs=1e-6)


if __name__ == "__main__":
    golden = json.loads(GOLDEN.read_text())
    for name in (*CASES, "sampling"):
        if golden.get(name, {}).get("code") != code_of(name):
            with tempfile.TemporaryDirectory() as scratch:
                golden[name] = {"code": code_of(name), "numbers": measure(name, Path(scratch))}
    GOLDEN.write_text(json.dumps(golden, indent=1) + "\n")
