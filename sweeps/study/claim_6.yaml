question: Does the best upper clip bound depend on the model's size?
base: {tricks: [group_mean, group_std]}
arms:
  clip_0.20: {}
  clip_0.24: {tricks: [clip_higher: {high: 0.24}]}
  clip_0.28: {tricks: [clip_higher: {high: 0.28}]}
  clip_0.32: {tricks: [clip_higher: {high: 0.32}]}
across:
  kind: [aligned]
  scale: [small, large]
seeds: 8
margin: 0.05
claims:
  - title: 6. The best upper bound is higher for the smaller model
    finding: The paper finds 0.32 best at 4B, and 0.28 at 8B.
    expect:
      - {arm: clip_0.32, where: {scale: small}, direction: higher}
      - {arm: clip_0.32, against: clip_0.28, where: {scale: small}, direction: higher}
      - {arm: clip_0.28, where: {scale: large}, direction: higher}
      - {arm: clip_0.32, against: clip_0.28, where: {scale: large}, direction: lower}
      - {arm: clip_0.32, against: clip_0.28, where: {scale: small}, minus: {scale: large}, direction: higher}
