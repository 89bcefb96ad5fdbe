title: H2O GNN's sensitivity to K and tau (Figures 3 and 4)
description: H2OGNN as in release 0.2, with one setting changed at a time. K is n_interests.
model: H2OGNN
config_files: [papers/h2ognn-protocol.yaml, presets/h2ognn-quick.yaml]
settings: {protocol: full}
plot_metrics: [Recall@20, NDCG@20]
control: defaults
variants:
  - {label: defaults}
sweeps:
  n_interests: [1, 2, 3, 4, 5, 6]
  tau: [0.1, 0.3, 0.5, 0.7, 0.9]
