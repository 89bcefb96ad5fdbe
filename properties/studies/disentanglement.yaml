title: H2O GNN's two channels during training (Figure 5)
description: >-
  H2OGNN as in release 0.2, trained with no early stop. Without the contrastive module the channels stay a random
  split of each vector, which shows how much separation t-SNE finds with no disentangling at all.
model: H2OGNN
config_files: [papers/h2ognn-protocol.yaml, presets/h2ognn-quick.yaml]
settings: {protocol: full, epochs: 120, stopping_step: 120}
plot_metrics: [Recall@20, NDCG@20]
record_channels: true
control: full model
variants:
  - {label: full model}
  - {label: no contrastive module, settings: {lambda1: 0.0, lambda2: 0.0, beta: 0.0}}
