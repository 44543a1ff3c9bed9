import os
import time


def compute_score(data_source, solution_str, ground_truth, extra_info):
    if not isinstance(solution_str, str):
        raise TypeError("the response must be text")
    return len(solution_str) / 100


def attempts(completions, trainer_state, **columns):
    if os.environ.get("HANG_AFTER_STEP") == str(trainer_state.global_step):
        time.sleep(600)
    return [completion.count(";") for completion in completions]
