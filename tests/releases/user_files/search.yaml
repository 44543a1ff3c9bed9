profile: short.yaml
plugins: [my_tricks.py]
base: {recipe: lite_ppo}
search: {seeds: 1, space: {tricks.length_penalty.coef: [0.1, 0.5]}}
seeds: 1
