question: Does Lite PPO's effect carry over to another architecture?
arms:
  grpo: {recipe: grpo}
  lite_ppo: {recipe: lite_ppo}
across:
  kind: [base]
  architecture: all
seeds: 8
margin: 0.05
claims:
  - title: Lite PPO's effect is the same in another architecture
    expect:
      - arm: lite_ppo
        where: {architecture: neox}
        minus: {architecture: qwen3}
        direction: same
        untestable:
          small: This profile has one architecture.
          paper: This profile has one architecture.
