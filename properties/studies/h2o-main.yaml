title: H2O GNN against baselines (Tables 3 to 5)
description: >-
  H2OGNN with our defaults, and with the paper's settings for {choice}; both keep our departures from its
  equations. Of the paper's baselines LightGCN and SHT are here. NGCF, SGL, EASE and Pop take the place of
  the rest.
model: H2OGNN
config_files: papers/h2ognn-protocol.yaml
settings: {protocol: full}
plot_metrics: [Recall@20, NDCG@20]
choices: [movielens, steam, yelp]
variants:
  - {label: H2OGNN (defaults)}
  - {label: "H2OGNN (paper, {choice})", config_files: "papers/h2ognn-{choice}.yaml"}
  - {label: LightGCN, model: LightGCN}
  - {label: SHT, model: SHT}
  - {label: NGCF, model: NGCF}
  - {label: SGL, model: SGL}
  - {label: EASE, model: EASE}
  - {label: Pop, model: Pop}
