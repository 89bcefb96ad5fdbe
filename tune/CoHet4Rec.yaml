n_layers: {int: [1, 4]}
softmax_temperature: {loguniform: [0.1, 0.5]}
popularity_weight: {uniform: [0.0, 1.0]}
embedding_size: {choice: [16, 32, 64, 128]}  # d
attention_size: {choice: [2, 4, 8, 16]}  # H
learning_rate: {loguniform: [0.005, 0.04]}
