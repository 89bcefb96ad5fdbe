half_life_days: {loguniform: [1, 1000]}
