# Does it help to stop dividing advantages by their group's std, as Dr. GRPO suggests? TRL is the trainer.
# Put train.jsonl and test.jsonl beside this file. Each row has a `prompt`, and an integer `answer`.
seeds: 5
metric: eval_reward
margin: 0.02
base:
  command:
    run: [python, train.py, "--seed={seed}", "--output_dir={out}"]
    options:
      --model: Qwen/Qwen2.5-0.5B-Instruct
      --train_file: train.jsonl
      --eval_file: test.jsonl
      --learning_rate: 1e-6
      --num_generations: 8
      --per_device_train_batch_size: 32
      --per_device_eval_batch_size: 64
      --max_completion_length: 256
      --max_steps: 100
      --logging_steps: 1
      --eval_strategy: steps
      --eval_steps: 10
      --eval_on_start: true
      --save_strategy: "no"
      --report_to: none
    logs: "{out}/trainer_state.json"
    inputs: [train.jsonl, test.jsonl]  # If these change, or train.py does, the runs are repeated.
    gpus: 1
arms:
  grpo: {}
  no_std: {command.options: {--scale_rewards: none}}
