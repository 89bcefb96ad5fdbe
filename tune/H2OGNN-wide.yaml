n_interests: {int: [1, 5]}  # K
tau: {loguniform: [0.05, 1.0]}
lambda1: {loguniform: [0.001, 1.0]}
lambda2: {loguniform: [0.001, 1.0]}
beta: {loguniform: [0.001, 1.0]}
mu: {uniform: [0.0, 2.0]}
learning_rate: {loguniform: [0.002, 0.03]}
dropout: {uniform: [0.0, 0.6]}
