# Rank each held-out item against 100 fixed negatives. The split applies only to a dataset that stores none.
eval_args:
  split: {LS: valid_and_test}
  mode: uni100
