"""Logs in the formats of verl's loggers. tests/peers/test_logs.py checks that verl writes the same."""

import json

import numpy as np

SCORE = "val-core/gsm8k/acc/mean@1"


def verl_rows(seed, gain=0.4, steps=100, length=200, every=10):
    """(step, metrics) for a run whose accuracy rises by `gain` in 100 steps."""
    rng = np.random.default_rng([seed, round(abs(gain) * 1000), length])
    rows = [(0, {SCORE: 0.2})]
    for step in range(1, steps + 1):
        accuracy = 0.2 + gain * step / 100
        metrics = {
            "actor/entropy": 1 - accuracy + rng.normal(0, 0.01),
            "actor/pg_clipfrac": rng.uniform(0, 0.01),
            "actor/grad_norm": rng.uniform(0.5, 1),
            "training/global_step": step,
            "critic/score/mean": accuracy + rng.normal(0, 0.03),
            "response_length/mean": float(length),
            "prompt_length/mean": 50.0,
            "timing_s/step": rng.uniform(29, 31),
            "perf/total_num_tokens": 64 * (length + 50),
        }
        rows.append((step, metrics | ({SCORE: accuracy + rng.normal(0, 0.01)} if step % every == 0 else {})))
    return rows


def console_line(step, metrics):
    return " - ".join([f"step:{step}", *(f"{name}:{value!r}" for name, value in metrics.items())]) + "\n"


def console(rows, planned=None):
    return f"Total training steps: {planned}\n" * bool(planned) + "".join(console_line(*row) for row in rows)


def json_lines(rows):
    return "".join(json.dumps({"step": step, "data": metrics}) + "\n" for step, metrics in rows)


def series_of(rows):
    names = dict.fromkeys(name for _, metrics in rows for name in metrics)
    return {name: {step: metrics[name] for step, metrics in rows if name in metrics} for name in names}


def wandb_chart(runs, *metrics):
    """A line chart's "Export panel data": every cell is quoted, and each line has a minimum and a maximum."""
    lines = {f"{run} - {name}": series_of(rows)[name] for run, rows in runs.items() for name in metrics}
    table = [["Step", *(line + end for line in lines for end in ("", "__MIN", "__MAX"))]]
    for step in sorted(set().union(*lines.values())):
        table.append([step, *(series.get(step, "") for series in lines.values() for _ in range(3))])
    return "\n".join(",".join(f'"{cell}"' for cell in row) for row in table)
