# Every departure from CoHet4Rec's equations, switched off. Give it after cohet4rec.yaml for the paper's settings too.
cosine_softmax: false
scale_scores: false
regularise_outputs: false
short_history: ~
hardest_of: 1
weight_averaging: 0.0
max_steps_per_epoch: ~
