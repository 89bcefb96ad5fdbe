k: {logint: [10, 500]}
shrink: {uniform: [0.0, 200.0]}
