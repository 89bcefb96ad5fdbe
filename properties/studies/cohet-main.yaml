title: CoHet4Rec against baselines (RQ1)
description: >-
  Each held-out item is ranked against 100 negatives, unless --protocol says otherwise. Of the paper's baselines,
  DGNN, MHCN, DiffNet, DGCF and NGCF are here. LightGCN, SGL, EASE and Pop read no links, and replace the other ten.
model: CoHet4Rec
settings: {protocol: sampled, eval_args: {split: {LS: valid_and_test}}}
plot_metrics: [Hit@10, NDCG@10]
variants:
  - {label: CoHet4Rec (defaults)}
  - {label: CoHet4Rec (paper), config_files: papers/cohet4rec.yaml}
  - {label: DGNN, model: DGNN}
  - {label: MHCN, model: MHCN}
  - {label: DiffNet, model: DiffNet}
  - {label: DGCF, model: DGCF}
  - {label: LightGCN, model: LightGCN}
  - {label: LightGCN (softmax), model: LightGCN, config_files: presets/lightgcn-softmax.yaml}
  - {label: NGCF, model: NGCF}
  - {label: SGL, model: SGL}
  - {label: EASE, model: EASE}
  - {label: Pop, model: Pop}
