# Chosen on validation. `recbole-h2o settings CoHet4Rec` describes the keys; papers/ has the paper's values.
embedding_size: 64
attention_size: 2
n_layers: 1
use_attention: true
use_layer_norm: true
use_output_norm: true
use_self_loop: true
concat_layers: true
use_links: true
use_categories: true

cosine_softmax: true
softmax_temperature: 0.22
scale_temperature: true
popularity_weight: 0.75
softmax_negatives: 1024

# Only BPR (cosine_softmax: false) reads these.
reg_weight: 2e-4
short_history: 15.0
hardest_of: 3
scale_scores: true
regularise_outputs: true

learning_rate: 0.02
weight_averaging: 0.9
train_batch_size: 4096
max_steps_per_epoch: 32
