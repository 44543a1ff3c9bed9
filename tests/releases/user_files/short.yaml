base:
  model.path: lab:qwen3-small-aligned
  data.train: {task: puzzle, size: 4}
  rollout: {prompts: 4, max_tokens: 40}
  train: {steps: 2, minibatches: 2, lr: 0, device: cpu}
  eval: {problems: 8, samples: 2}
