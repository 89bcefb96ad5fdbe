# The best of seven sets on the validation rows of ml-100k, steam, lastfm and ciao-dgnn together.
embedding_size: 128
n_layers: 3
reg_weight: 3e-4
require_pow: true # the squared penalty of LightGCN's paper; RecBole's default takes its root
learning_rate: 0.005
weight_averaging: 0.9
train_batch_size: 4096
