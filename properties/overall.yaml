# Defaults for every model, over RecBole's own. `recbole-h2o settings` describes the keys.
protocol: full
split_seed: 2020
retrain: ~
use_times: ~
rank_new_items: false
exclude_seen: true
data_path: ~
gpu_id: ~
threads: ~
check_memory: true

CATEGORY_FIELD: ~
TITLE_FIELD: ~
product_columns: []
rules: ~
extra_relations: []
feature_fields: []
NET_SOURCE_ID_FIELD: source_id
NET_TARGET_ID_FIELD: target_id
undirected_net: false

# Robustness: fractions of the training interactions and of the links.
drop_interactions: 0.0
add_interactions: 0.0
drop_links: 0.0
add_links: 0.0
perturbation_seed: 2020

# One stopping rule for all models.
epochs: 500
stopping_step: 20
valid_metric: NDCG@10
lr_decay: 1.0
weight_averaging: 0.0
max_steps_per_epoch: ~

metrics: [Recall, NDCG, Hit]
topk: [5, 10, 20]
metric_decimal_place: 6
eval_batch_size: 2097152
