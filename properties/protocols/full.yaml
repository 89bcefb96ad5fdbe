# Rank the whole catalogue. The split applies only to a dataset that stores none.
eval_args:
  split: {RS: [0.8, 0.1, 0.1]}
  mode: full
