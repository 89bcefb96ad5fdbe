half_life_days: {loguniform: [1, 1000]}
popularity_half_life_days: {loguniform: [0.25, 1000]}
