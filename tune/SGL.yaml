ssl_tau: {loguniform: [0.1, 1.0]}
ssl_weight: {loguniform: [0.005, 0.5]}
drop_ratio: {uniform: [0.05, 0.4]}
reg_weight: {loguniform: [1e-6, 1e-2]}
learning_rate: {loguniform: [0.001, 0.02]}
