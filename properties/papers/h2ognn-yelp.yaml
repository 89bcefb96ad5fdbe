# H2O GNN's settings for Yelp (its section 6.4). Add h2ognn-protocol.yaml for its split and stopping rule.
learning_rate: 0.005
dropout: 0.5
lambda1: 0.4
lambda2: 0.1
n_interests: 3
tau: 0.7
beta: 0.3
regularisation_scale: 1.0
n_heads: 12
head_size: 32
train_batch_size: 512 # users
max_steps_per_epoch: ~
learner: adamw
weight_averaging: 0.0
weight_decay: 0.01 # not stated: AdamW's default
