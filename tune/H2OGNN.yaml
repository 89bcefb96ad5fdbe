n_interests: {int: [1, 5]}  # K
tau: {loguniform: [0.05, 1.0]}
lambda1: {loguniform: [0.01, 2.0]}
lambda2: {loguniform: [0.01, 2.0]}
beta: {loguniform: [0.001, 1.0]}
dropout: {uniform: [0.1, 0.7]}
shrinkage: {loguniform: [0.5, 50]}
