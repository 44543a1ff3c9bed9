# Trains the tiny models that ship with the package on a generated puzzle.
# Each run uses one CPU core and needs no network access.
conditions:
  kind: [base, aligned]
  difficulty: [medium, easy, hard]
  scale: [small, large]
  architecture: [qwen3, neox]
base:
  rollout: {prompts: 16, group_size: 8, max_tokens: 40, batch_size: 1024}
  # Among 1e-5, 1e-4, 1e-3 and 3e-3, this critic_lr gave the critic the highest explained variance.
  # At 1e-5, the critic explains none of the variance.
  train: {steps: 50, minibatches: 4, critic_lr: 1e-3, device: cpu}
  eval: {every: 10, problems: 256, samples: 4}
cases:
  # These learning rates were tuned on the baseline arm only. At a much lower rate, PPO clipping rarely triggers.
  # At a much higher rate, training is unstable.
  - when: {scale: small}
    train.lr: 6e-4
  - when: {scale: large}
    train.lr: 3e-4
  - when: {difficulty: easy}
    data.train: {task: puzzle, size: 4}
  - when: {difficulty: medium}
    data.train: {task: puzzle, size: 5}
  - when: {difficulty: hard}
    data.train: {task: puzzle, size: 6}
  - when: {architecture: qwen3, scale: small, kind: base}
    model.path: lab:qwen3-small-base
  - when: {architecture: qwen3, scale: small, kind: aligned}
    model.path: lab:qwen3-small-aligned
  - when: {architecture: qwen3, scale: large, kind: base}
    model.path: lab:qwen3-large-base
  - when: {architecture: qwen3, scale: large, kind: aligned}
    model.path: lab:qwen3-large-aligned
  - when: {architecture: neox, scale: small, kind: base}
    model.path: lab:neox-small-base
  - when: {architecture: neox, scale: small, kind: aligned}
    model.path: lab:neox-small-aligned
  - when: {architecture: neox, scale: large, kind: base}
    model.path: lab:neox-large-base
  - when: {architecture: neox, scale: large, kind: aligned}
    model.path: lab:neox-large-aligned
