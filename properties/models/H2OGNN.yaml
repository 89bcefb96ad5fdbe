# Chosen on validation. `recbole-h2o settings H2OGNN` describes the keys; papers/ has the paper's values.
embedding_size: 64
n_heads: 2
head_size: 32
dropout: 0.3
mu: 1.0
n_interests: 2
multi_interest: true
tau: 0.2
lambda1: 0.3
lambda2: 0.3
beta: 0.05
category_neighbours: 10
contrast_anchors: 256
contrast_pairs: 1
rescale_interests: true
hide_ratio: 0.25
ranking_targets: masked
exclude_visible: true
ranking_loss: softmax
softmax_items: 2048
correlation_reduction: mean
item_residual: true
target_weight_power: 0.5
shrinkage: 10.0
contrast_mlp: false
share_outsiders: true
popularity_weight: 0.0

# With ~, each depends on the size of the catalogue.
softmax_temperature: ~ # 0 for a small one (inner products), 0.1 for a large one
input_smoothing: ~ # 0, or 2
regularisation_scale: ~ # 1, or 1/3: it multiplies dropout, lambda1, lambda2 and shrinkage

learner: adamw
learning_rate: 0.02
weight_decay: 0.1
weight_averaging: 0.9
train_batch_size: 256
max_steps_per_epoch: 16
train_neg_sample_args: ~
