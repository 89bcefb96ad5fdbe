title: Accuracy against missing and noisy interactions
description: >-
  A fraction of the training interactions is dropped, or as many random ones are added. Validation and test
  are the same at every point.
variants:
  - {label: H2OGNN, model: H2OGNN}
  - {label: CoHet4Rec, model: CoHet4Rec}
  - {label: LightGCN, model: LightGCN}
  - {label: SGL, model: SGL}
shared_sweeps:
  drop_interactions: [0, 0.1, 0.2, 0.4]
  add_interactions: [0, 0.1, 0.2, 0.4]
