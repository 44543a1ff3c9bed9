# The four arms that `ablate screen negative_controls --catalogue` proposed.
question: Do the tricks that change the update most help?
profile: routes
base: {tricks: [group_mean, group_std]}
arms:
  baseline: {}
  with_best_gap: {tricks: [best_gap], without: [group_mean]}
  with_variance_filter: {tricks: [variance_filter]}
  with_high_entropy_tokens: {tricks: [high_entropy_tokens]}
  with_gae: {tricks: [gae], without: [group_mean, group_std]}
across:
  kind: [base]
seeds: {looks: [4, 6, 9, 12]}
paired: true
margin: 0.03
