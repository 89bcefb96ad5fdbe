user_neighbours: {choice: [100, 300, 500, 900, 1300]}
within_decay_rate: {uniform: [0.5, 1.0]}
group_decay_rate: {uniform: [0.3, 1.0]}
group_count: {int: [2, 23]}
alpha: {uniform: [0.0, 1.0]}
