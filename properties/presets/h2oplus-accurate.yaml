# H2OPlus with two more sources, for large catalogues. It takes several times as long as the defaults.
candidates: 300
lightgcn_steps: 100
embedding_size: 128
regression_neighbours: 300
