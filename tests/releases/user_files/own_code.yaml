profile: short.yaml
plugins: [my_tricks.py]
base: {data.train: sums.csv, train.epochs: 1, train.minibatches: 1}
arms:
  trick: {recipe: brief, tricks: [decaying_kl, clip_higher]}
  reward: {rewards: [exact, my_rewards.py]}
seeds: 1
