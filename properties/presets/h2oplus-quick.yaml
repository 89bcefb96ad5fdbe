# H2OPlus from short lists of neighbours alone. It is several times quicker than the defaults, and less accurate.
candidates: 50
item_neighbours: 40
user_neighbours: 40
second_hop_items: 10
spectral_rank: 0
als_factors: 0
regression_items: 0
ranker_lists: 2000
embeddings_below: 0.0
