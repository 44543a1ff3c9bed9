question: Does each of four tricks help by itself?
base:
  tricks: [group_mean, group_std]
design:
  add_one: [clip_higher, token_level_loss, overlong_filter, dynamic_sampling]
seeds: {looks: [3, 4, 5, 6, 8]}
margin: 0.05
