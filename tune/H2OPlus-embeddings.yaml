temperature: {loguniform: [0.1, 0.4]}
dropout: {uniform: [0.2, 0.7]}
query_dropout: {uniform: [0.0, 0.5]}
regression_penalty: {loguniform: [20, 1000]}
regression_boost: {uniform: [0.5, 3.0]}
embedding_loss_weight: {uniform: [0.0, 1.0]}
learning_rate: {loguniform: [0.005, 0.04]}
