question: Does overlong filtering help, and at which length limits?
base: {tricks: [group_mean, group_std]}
design: {add_one: [overlong_filter]}
across:
  kind: [base]
  rollout.max_tokens: [100%, 200%, 250%]  # With the paper profile, these limits are 8k, 16k and 20k tokens.
seeds: 8
margin: 0.05
claims:
  - title: 8. Overlong filtering helps at a short limit, and little at a long one
    finding: The paper finds a gain at 8k tokens, and little at 20k.
    expect:
      - {arm: with_overlong_filter, where: {rollout.max_tokens: 100%}, direction: higher}
      - {arm: with_overlong_filter, where: {rollout.max_tokens: 250%}, direction: same}
      - {arm: with_overlong_filter, where: {rollout.max_tokens: 100%}, minus: {rollout.max_tokens: 250%}, direction: higher}
