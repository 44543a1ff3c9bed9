# Trains pretrained SmolLM2 models on addition problems written in plain English. Each run uses the CPU or one GPU.
conditions:
  kind: [base, aligned]
  difficulty: [medium, easy, hard]
  scale: [small, large]
  architecture: [llama]
base:
  model: {chat_template: false}  # Base and aligned models get the same prompt, so only their weights differ.
  data: {template: "Question: {question}\nAnswer:"}
  rollout: {prompts: 8, group_size: 8, max_tokens: 8}
  train: {steps: 20, minibatches: 2, lr: 1e-5, micro_tokens: 1024, threads: 2}
  eval: {every: 5, problems: 64, samples: 2}
cases:
  - when: {difficulty: easy}
    data.train: {task: arithmetic, size: 1}
  - when: {difficulty: medium}
    data.train: {task: arithmetic, size: 2}
  - when: {difficulty: hard}
    data.train: {task: arithmetic, size: 3}
  - when: {scale: small, kind: base}
    model.path: HuggingFaceTB/SmolLM2-135M
  - when: {scale: small, kind: aligned}
    model.path: HuggingFaceTB/SmolLM2-135M-Instruct
  - when: {scale: large, kind: base}
    model.path: HuggingFaceTB/SmolLM2-360M
  - when: {scale: large, kind: aligned}
    model.path: HuggingFaceTB/SmolLM2-360M-Instruct
