title: Accuracy against missing and noisy links
description: >-
  A fraction of the links is dropped, or as many random ones are added. The interactions are the same at
  every point.
variants:
  - {label: CoHet4Rec, model: CoHet4Rec}
  - {label: DGNN, model: DGNN}
  - {label: MHCN, model: MHCN}
  - {label: DiffNet, model: DiffNet}
shared_sweeps:
  drop_links: [0, 0.25, 0.5, 0.75]
  add_links: [0, 0.25, 0.5, 1]
