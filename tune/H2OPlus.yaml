candidates: {logint: [100, 500]}
item_neighbours: {logint: [30, 300]}
user_neighbours: {logint: [50, 500]}
spectral_rank: {choice: [64, 128, 256, 512]}
als_factors: {choice: [32, 64, 128, 256]}
regression_penalty: {loguniform: [20, 1000]}
