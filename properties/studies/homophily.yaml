title: Accuracy against homophily (H2O GNN's Table 1)
description: >-
  Four subsets of users, from low homophily to high, matched in size and history length. A 2-layer LightGCN
  stands in for the paper's 2-layer GCN. Pop shows whether a subset is easier without any graph.
  Both models have their settings of release 0.2.
config_files: papers/h2ognn-protocol.yaml
settings: {protocol: full}
plot_metrics: [Recall@20, NDCG@20]
homophily_subsets: 4
variants:
  - {label: H2OGNN, model: H2OGNN, config_files: presets/h2ognn-quick.yaml}
  - {label: LightGCN, model: LightGCN, config_files: presets/lightgcn-quick.yaml, settings: {n_layers: 2}}
  - {label: Pop, model: Pop}
