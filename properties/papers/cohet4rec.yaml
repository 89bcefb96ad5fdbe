# CoHet4Rec's best settings (its RQ6). Its protocol is --protocol=sampled.
embedding_size: 16
attention_size: 8
n_layers: 2
cosine_softmax: false
reg_weight: 5e-4
short_history: ~
# The paper states no optimiser settings. These are those of DGNN, whose set-up it follows.
learning_rate: 0.01
lr_decay: 0.985
weight_averaging: 0.0
train_batch_size: 4096
max_steps_per_epoch: ~
