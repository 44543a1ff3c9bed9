"""Uses every public name, and prints what it gets as JSON."""

import json

import torch
from my_tricks import LengthPenalty

import ablate

result = ablate.run("finished.yaml", {"eval.samples": 2}, profile="short.yaml", seeds=2, out="runs", jobs=1)
frames = ("comparisons", "main_effects", "interactions", "runs", "curves", "traps")

recipe = ablate.compose(["dapo", {"clip_higher": {"high": 0.1}}, LengthPenalty(coef=0.2)])
mask, groups = torch.tensor([[1, 1, 0], [1, 1, 1], [1, 0, 0], [1, 1, 0]]), [0, 0, 1, 1]
rewards = recipe.shape([1, 0, 1, 1], mask, max_tokens=3)
advantages = recipe.advantages(rewards, groups, mask)
logp = torch.linspace(-1.5, -0.5, 12).view(4, 3)
critic, values = ablate.compose("ppo"), torch.full((4, 3), 0.5)
returns = critic.returns(rewards, mask, values=values)
try:
    ablate.compose("no_such_trick")
except ablate.InputError as error:
    is_refused = isinstance(error, ValueError)

output = {
    "types": [isinstance(result, ablate.Result), isinstance(recipe, ablate.Recipe), is_refused, result.report.exists()],
    "names": {"slots": ablate.slots.__all__, **{name: getattr(result, name).columns for name in frames}},
    "runs": result.runs.select("id", "arm", "seed", "status", "score").rows(),
    "numbers": [
        result.comparisons["effect"][0],
        *recipe.keep([1, 0, 1, 1], groups).double().tolist(),
        *advantages.flatten().tolist(),
        recipe.loss(logp, logp.flip(0), advantages, mask, weights=recipe.weights(mask)).item(),
        critic.value_loss(values + 0.1, values, returns, mask).item(),
    ],
}
print(json.dumps(output))
