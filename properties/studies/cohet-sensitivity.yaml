title: CoHet4Rec's sensitivity to L, lambda, d and H (RQ6)
description: >-
  CoHet4Rec with the paper's settings, and one of them changed at a time over its range. d also goes to 32,
  since the paper says that accuracy falls beyond 16.
model: CoHet4Rec
config_files: papers/cohet4rec.yaml
settings: {protocol: sampled, eval_args: {split: {LS: valid_and_test}}}
plot_metrics: [Hit@10, NDCG@10]
control: defaults
variants:
  - {label: defaults}
sweeps:
  n_layers: [1, 2, 3, 4] # L
  reg_weight: [5e-5, 5e-4, 5e-3] # lambda
  embedding_size: [4, 8, 16, 32] # d
  attention_size: [2, 4, 8, 16] # H
