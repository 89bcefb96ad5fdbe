# H2O GNN's split and stopping rule (its sections 6.2 and 6.4), for any model. A stored split still wins.
eval_args:
  split: {RS: [0.6, 0.2, 0.2]}
epochs: 200
stopping_step: 9 # RecBole stops after stopping_step + 1 epochs without improvement, and the paper after 10.
