n_layers: {int: [1, 4]}
reg_weight: {loguniform: [1e-6, 1e-2]}
embedding_size: {choice: [32, 64, 128]}
learning_rate: {loguniform: [0.001, 0.02]}
