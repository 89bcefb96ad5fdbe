title: What H2OGNN's departures from the paper earn
description: H2OGNN's defaults, with each departure switched off alone, and then all of them.
model: H2OGNN
control: defaults
variants:
  - {label: defaults}
  - {label: interests not rescaled, settings: {rescale_interests: false}}
  - {label: no hidden edges, settings: {hide_ratio: 0.0}}
  - {label: visible items as targets, settings: {ranking_targets: all}}
  - {label: visible items in softmax, settings: {exclude_visible: false}}
  - {label: binary loss, settings: {ranking_loss: binary}}
  - {label: summed correlation, settings: {correlation_reduction: sum}}
  - {label: no item residual, settings: {item_residual: false}}
  - {label: unweighted targets, settings: {target_weight_power: 0.0}}
  - {label: no shrinkage, settings: {shrinkage: 0.0}}
  - {label: MLP before the contrast, settings: {contrast_mlp: true}}
  - {label: own outsiders only, settings: {share_outsiders: false}}
  - {label: no weight averaging, settings: {weight_averaging: 0.0}}
  - {label: no departures, config_files: papers/h2ognn-literal.yaml}
