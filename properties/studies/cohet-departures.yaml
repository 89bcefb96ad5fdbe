title: What CoHet4Rec's departures from the paper earn
description: >-
  CoHet4Rec's defaults, with each departure switched off alone, and then all of them. Four departures apply only to
  BPR, so compare those variants with the variant BPR.
model: CoHet4Rec
control: defaults
variants:
  - {label: defaults}
  - {label: no popularity term, settings: {popularity_weight: 0.0}}
  - {label: unscaled temperature, settings: {scale_temperature: false}}
  - {label: no weight averaging, settings: {weight_averaging: 0.0}}
  - {label: BPR, settings: {cosine_softmax: false}}
  - {label: BPR with unscaled scores, settings: {cosine_softmax: false, scale_scores: false}}
  - {label: BPR with L2 on the weights, settings: {cosine_softmax: false, regularise_outputs: false}}
  - {label: BPR with no hard negatives, settings: {cosine_softmax: false, hardest_of: 1}}
  - {label: BPR as for short histories, settings: {cosine_softmax: false, short_history: null}}
  - {label: no departures, config_files: papers/cohet4rec-literal.yaml}
