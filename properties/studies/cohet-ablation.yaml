title: CoHet4Rec's ablation (RQ2 and RQ3)
description: CoHet4Rec's defaults without each part, and without each kind of side information.
model: CoHet4Rec
settings: {protocol: sampled, eval_args: {split: {LS: valid_and_test}}}
plot_metrics: [Hit@10, NDCG@10]
control: full model
variants:
  - {label: full model}
  - {label: no GNN, settings: {n_layers: 0}}
  - {label: no attention, settings: {use_attention: false}}
  - {label: no layer norm, settings: {use_layer_norm: false}}
  - {label: no links, settings: {use_links: false}}
  - {label: no categories, settings: {use_categories: false}}
  - {label: no links or categories, settings: {use_links: false, use_categories: false}}
