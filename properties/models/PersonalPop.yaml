# Both chosen on Online Retail's validation window.
half_life_days: 120.0
popularity_half_life_days: 2.0
