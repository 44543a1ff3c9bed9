question: Which of seven tricks help, on average over the others?
base:
  tricks: [group_mean, group_std]
design:
  fractional: [clip_higher, token_level_loss, overlong_filter, dual_clip, kl_loss, overlong_penalty, dynamic_sampling]
margin: 0.05
