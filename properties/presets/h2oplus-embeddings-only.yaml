# H2OPlus as in release 0.2: embeddings and the regression, with no ranker.
candidates: 0
spectral_rank: 0
embeddings_below: ~
embedding_size: 128
temperature: 0.2
