"""Turn a rollout into a training batch: score it under the old policy and compute its advantages."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ablate.recipe.recipe import Recipe
from ablate.recipe.tally import Tally
from ablate.records.metrics import REFERENCE_KL, SAMPLER_GAP
from ablate.train.learning.packing import length_mask, padded
from ablate.train.protocols import Learner
from ablate.train.rollouts.rollout import Rollout
from ablate.train.types import Batch, Sampling


def prepare(
    rollout: Rollout,
    learner: Learner,
    recipe: Recipe,
    truncated_sampling: Sampling | None,
    tally: Tally,
    *,
    reuse_sampler_logp: bool,
    **batch_constants: Any,
) -> Batch:
    """Pass `truncated_sampling` if the sampler's log-probabilities are renormalised after top-k or top-p.

    `batch_constants` are the recipe's inputs that are the same for every response.
    """
    completions = [response.completion for response in rollout.responses]
    prompts = tuple(response.prompt for response in rollout.responses)
    responses = tuple(completion.ids for completion in completions)
    mask = length_mask(responses)
    old = learner.score(prompts, responses, truncated_sampling, policy=not reuse_sampler_logp)
    sampler_logp = padded([completion.logp for completion in completions], np.float32)
    if reuse_sampler_logp:
        old = replace(
            old, logp=sampler_logp, entropy=padded([completion.entropy for completion in completions], np.float32)
        )
    assert old.logp is not None
    assert old.entropy is not None
    if old.truncated_logp is not None:
        sampler_logp += old.logp - old.truncated_logp
    tally.add("policy/entropy", old.entropy, mask)
    if not reuse_sampler_logp:
        tally.add(SAMPLER_GAP, (old.logp - sampler_logp).abs(), mask)
    if old.ref_logp is not None:
        log_ratio = (old.ref_logp - old.logp).double()
        tally.add(REFERENCE_KL, log_ratio.expm1() - log_ratio, mask)
    inputs = {
        "mask": mask,
        "groups": rollout.groups,
        "truncated": torch.tensor([completion.truncated for completion in completions]),
        "tokens": padded(responses, np.int64),
        "old_logp": old.logp,
        "old_entropy": old.entropy,
        "old_ref_kl": old.ref_kl,
        "ref_logp": old.ref_logp,
        "sampler_logp": sampler_logp,
        **batch_constants,
    }
    advantages = recipe.advantages(rollout.rewards, greedy_rewards=rollout.greedy_rewards, values=old.values, **inputs)
    returns = None
    if old.values is not None:
        returns = recipe.returns(rollout.rewards, values=old.values, **inputs).float()
        _measure_critic(old.values[mask], returns[mask], tally)
    inputs |= {"rewards": rollout.totals, "advantages": advantages.float(), "old_values": old.values}
    return Batch(prompts, responses, returns=returns, reuses_sampler_logp=reuse_sampler_logp, **inputs)


def _measure_critic(values: Tensor, returns: Tensor, tally: Tally) -> None:
    tally.add("critic/value", values)
    if returns.max() - returns.min() > 1e-6:  # Explained variance is undefined for constant returns.
        tally.note("critic/explained_variance", float(1 - (returns - values).double().var() / returns.double().var()))
