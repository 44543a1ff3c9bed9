from ablate import slots

SCALE = 2.0
RECIPES = {"brief": ["group_mean", {"length_penalty": {"coef": 0.3}}]}


class LengthPenalty(slots.RewardTerm):
    """r -= 2 x coef x length / max_tokens."""

    name = "length_penalty"
    coef: float = 0.1

    def caution(self, others):
        return None if others else "there is no baseline."

    def term(self, inputs):
        return -SCALE * self.coef * inputs.lengths.double() / inputs.max_tokens


class DecayingKl(slots.TokenPenalty):
    """A KL penalty whose coefficient halves at every step."""

    name = "decaying_kl"
    needs_advantage = False

    @property
    def needs(self):
        return frozenset({"ref_logp"})

    def first_state(self):
        return {"coef": 0.1}

    def next_state(self, state, metrics):
        return {"coef": state["coef"] / 2}

    def penalty(self, inputs):
        return inputs.state[self.name]["coef"] * (inputs.logp - inputs.ref_logp).square()
