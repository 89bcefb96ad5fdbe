reg_weight: {loguniform: [1.0, 10000.0]}
