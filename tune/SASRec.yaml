n_layers: {choice: [1, 2, 3]}
n_heads: {choice: [1, 2, 4]}
hidden_dropout_prob: {uniform: [0.1, 0.7]}
attn_dropout_prob: {uniform: [0.1, 0.7]}
learning_rate: {loguniform: [0.001, 0.01]}
weight_decay: {loguniform: [0.01, 0.5]}
