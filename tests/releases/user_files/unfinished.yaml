profile: short.yaml
base:
  tricks: [group_mean, kl_reward: {target: 0.01}]
  rewards: [task, my_rewards.py:attempts]
  train: {steps: 4, lr: 3e-4, checkpoint_every: 2}
arms: {only: {}}
seeds: 1
