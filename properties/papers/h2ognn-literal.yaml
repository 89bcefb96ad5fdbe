# Every departure from H2O GNN's equations, switched off.
rescale_interests: false
hide_ratio: 0.1 # not stated: section 5.2 masks "a small fraction" for the contrast
ranking_targets: all
exclude_visible: false
ranking_loss: binary
softmax_items: 0
correlation_reduction: sum
item_residual: false
target_weight_power: 0.0
shrinkage: 0.0
contrast_mlp: true
share_outsiders: false
softmax_temperature: 0.0
popularity_weight: 0.0
input_smoothing: 0.0
regularisation_scale: 1.0
weight_averaging: 0.0
