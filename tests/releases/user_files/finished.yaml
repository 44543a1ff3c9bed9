question: Does DAPO beat GRPO?
profile: short.yaml
base: {train.lr: 3e-4}
arms:
  grpo: {recipe: grpo}
  dapo: {recipe: dapo}
seeds: 2
margin: 0.05
claims:
  - title: DAPO is better
    expect: [{arm: dapo, direction: higher}]
