# LightGCN's defaults in release 0.2.
embedding_size: 64
n_layers: 3
reg_weight: 1e-4
require_pow: false
learning_rate: 0.005
weight_averaging: 0.0
train_batch_size: 4096
