# LightGCN with CoHet4Rec's loss and limit on steps. docs/cohet4rec.md explains the loss.
cosine_softmax: true
softmax_temperature: 0.22
scale_temperature: true
popularity_weight: 0.75
reg_weight: 0.0
max_steps_per_epoch: 32
