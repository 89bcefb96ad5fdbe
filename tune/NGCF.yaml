hidden_size_list: {choice: [[64], [64, 64], [64, 64, 64]]}
reg_weight: {loguniform: [1e-6, 1e-2]}
message_dropout: {uniform: [0.0, 0.4]}
learning_rate: {loguniform: [0.0005, 0.01]}
