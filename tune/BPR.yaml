embedding_size: {choice: [32, 64, 128]}
learning_rate: {loguniform: [0.0005, 0.02]}
weight_decay: {loguniform: [1e-8, 1e-4]}
