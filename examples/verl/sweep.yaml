# Does a higher upper clip bound help GRPO on GSM8K? verl 0.9 is the trainer, on one GPU per run.
# Put train.parquet and test.parquet, from verl's examples/data_preprocess/gsm8k.py, beside this file.
# The overrides are checked against verl's config, but this sweep has not been trained.
# For your own command, or another release, use `ablate import-verl --keep-verl`.
profile: own
seeds: 5
metric: val-core/openai/gsm8k/acc/mean@1
margin: 0.02
base:
  command:
    run: [python3, -m, verl.trainer.main_ppo]
    options:
      algorithm.adv_estimator: grpo
      data.train_files: train.parquet
      data.val_files: test.parquet
      data.train_batch_size: 256
      actor_rollout_ref.model.path: Qwen/Qwen2.5-0.5B-Instruct
      actor_rollout_ref.actor.ppo_mini_batch_size: 64  # With several updates per rollout, clipping can act.
      actor_rollout_ref.actor.use_dynamic_bsz: true
      actor_rollout_ref.rollout.name: vllm
      actor_rollout_ref.rollout.n: 8
      actor_rollout_ref.rollout.tensor_model_parallel_size: 1
      trainer.n_gpus_per_node: 1
      trainer.total_training_steps: 100
      trainer.test_freq: 10
      # The seed sets the order of the data, and vLLM's sampling.
      data.seed: "{seed}"
      actor_rollout_ref.rollout.seed: "{seed}"
      # Each run writes to its own folder and starts from the model. The inner quotes are for Hydra.
      trainer.default_local_dir: "'{out}/checkpoints'"
      hydra.run.dir: "'{out}/hydra'"
      trainer.resume_mode: disable
      trainer.logger: [console, file]
    env:
      VERL_FILE_LOGGER_PATH: "{out}/metrics.jsonl"
      RAY_ADDRESS: local  # Each run starts its own Ray instance, on the GPUs that it was given.
    logs: "{out}/metrics.jsonl"
    inputs: [train.parquet, test.parquet]
    gpus: 1
arms:
  grpo: {}
  clip_higher: {command.options: {actor_rollout_ref.actor.clip_ratio_high: 0.28}}
