# H2O GNN's settings for MovieLens (its section 6.4). Add h2ognn-protocol.yaml for its split and stopping rule.
learning_rate: 0.002
dropout: 0.3
lambda1: 0.5
lambda2: 0.2
n_interests: 5
tau: 0.5
beta: 0.2
regularisation_scale: 1.0
n_heads: 12
head_size: 32
train_batch_size: 512 # users
max_steps_per_epoch: ~
learner: adamw
weight_averaging: 0.0
weight_decay: 0.01 # not stated: AdamW's default
