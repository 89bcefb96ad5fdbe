# For presets/lightgcn-softmax.yaml. The loss's settings have the ranges of CoHet4Rec.yaml.
n_layers: {int: [1, 4]}
softmax_temperature: {loguniform: [0.1, 0.5]}
popularity_weight: {uniform: [0.0, 1.0]}
embedding_size: {choice: [32, 64, 128]}
learning_rate: {loguniform: [0.001, 0.02]}
