title: H2O GNN's ablation (Table 6)
description: >-
  H2OGNN's defaults without each of the paper's three parts, and with its equations taken literally.
 
model: H2OGNN
config_files: papers/h2ognn-protocol.yaml
settings: {protocol: full}
plot_metrics: [Recall@20, NDCG@20]
control: full model
variants:
  - {label: full model}
  - {label: no heterophily attention, settings: {mu: 0.0}}
  - {label: no contrastive module, settings: {lambda1: 0.0, lambda2: 0.0, beta: 0.0}}
  - {label: no multiple interests, settings: {multi_interest: false}}
  - {label: literal equations, config_files: papers/h2ognn-literal.yaml, settings: {weight_averaging: 0.0}}
