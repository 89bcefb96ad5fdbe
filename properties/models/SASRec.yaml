# The architecture's defaults are RecBole's. These optimiser settings are the only ones that were tried,
# on the validation splits of beauty and lastfm-s3rec.
learner: adamw
learning_rate: 0.005
weight_decay: 0.1
weight_averaging: 0.8
train_batch_size: 1024 # in targets, as in RecBole
