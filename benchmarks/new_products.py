"""How well products with no order are ranked, against TF-IDF cosine on their titles.

A tenth of Online Retail's products lose all their orders, and stay in the product file. Only they are ranked,
and a hit is one that the customer did order. The method's constants were chosen with --seed 1.
"""

import argparse
import tempfile

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import ndcg_score

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.convert import Options, convert_frames

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("orders", help="Online Retail, as Parquet")
parser.add_argument("--seed", type=int, default=2020)
parser.add_argument("--embed-titles", metavar="MODEL", help="a sentence-transformers model")
arguments = parser.parse_args()

orders = pd.read_parquet(arguments.orders).dropna(subset="CustomerID").query("Quantity > 0")
orders["CustomerID"] = orders["CustomerID"].astype(str)
titles = orders.groupby("StockCode")["Description"].agg(lambda history_matrix: history_matrix.mode()[0])
new = titles.sample(frac=0.1, random_state=arguments.seed).index
bought = pd.crosstab(orders["CustomerID"], orders["StockCode"]) > 0
history, targets = bought.drop(columns=new), bought[new]
customers = bought.index[history.any(axis=1) & targets.any(axis=1)]

vectors = pd.DataFrame(TfidfVectorizer().fit_transform(titles).toarray(), titles.index)
cosines = (vectors.loc[history.columns] @ vectors.loc[new].T).to_numpy()
history_matrix = history.loc[customers].to_numpy()
scores = {
    "TF-IDF, cosine to the mean of the history": history_matrix @ cosines,
    "TF-IDF, largest cosine to a history item": np.stack(
        [cosines[row].max(axis=0) for row in history_matrix]
    ),
}
with tempfile.TemporaryDirectory() as directory:
    known = orders[~orders["StockCode"].isin(new)]
    options = Options(ratios=(100, 0, 0), embed_titles=arguments.embed_titles)
    convert_frames(known, "retail", directory, categories=titles.reset_index(), options=options)
    for name in ("H2OPlus", "EASE"):
        config = experiment.configure(
            name, "retail", overrides={"data_path": directory, "checkpoint_dir": directory}
        )
        model = recbole_h2o.load(experiment.run(config).run_dir)
        recommendations = model.recommend(customers, items=new, k=len(new), strict=True)
        scores[name] = recommendations.pivot(index="user_id", columns="item_id", values="score").loc[
            customers, new
        ]
        fraction = model.recommend(customers)["item_id"].isin(new).mean()
        print(f"{name}: new products fill {fraction:.1%} of the unfiltered top 10")

print(f"{len(customers):,} customers, {len(new):,} new products. NDCG@10:")
for name, values in scores.items():
    print(f"{ndcg_score(targets.loc[customers], values, k=10):.4f}  {name}")
