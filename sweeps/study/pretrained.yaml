question: Does a higher upper clip bound help a pretrained, aligned model?
profile: small
base:
  tricks: [group_mean, group_std]
  eval: {problems: 128, samples: 1}  # The profile's 64 evaluation problems are too few for a margin of 0.05.
arms:
  clip_0.20: {}
  clip_0.28: {tricks: [clip_higher: {high: 0.28}]}
across:
  kind: [aligned]
seeds: 3
margin: 0.05
claims:
  - title: Clip-higher helps a pretrained, aligned model
    finding: This is the first half of claim 4.
    expect:
      - {arm: clip_0.28, direction: higher}
