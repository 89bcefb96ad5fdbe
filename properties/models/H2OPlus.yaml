# One set for all data, chosen on validation. `recbole-h2o settings H2OPlus` describes the keys.
use_categories: true
use_links: true
regression_items: 3000
regression_penalty: 150.0

candidates: 200
item_neighbours: 100
user_neighbours: 150
second_hop_items: 50
spectral_rank: 256
als_factors: 128
ranker_lists: 12000
ranker_passes: 4
regression_neighbours: 0
lightgcn_steps: 0
last_order_folds: ~
use_transitions: true

embeddings_below: 12.0
embedding_passes: 15
embedding_size: 96
dropout: 0.5
query_dropout: 0.3
temperature: 0.18
use_item_audience: true
shrinkage: 1.0
regression_boost: 2.0
embedding_loss_weight: 0.3
hide_ratio: 0.4
softmax_items: 2048
target_weight_power: 0.5

learning_rate: 0.02
train_batch_size: 256
max_steps_per_epoch: 16
train_neg_sample_args: ~
