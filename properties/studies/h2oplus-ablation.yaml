title: What each part of H2OPlus earns
description: H2OPlus's defaults, with each part switched off alone.
model: H2OPlus
control: full model
variants:
  - {label: full model}
  - {label: no ranker, settings: {candidates: 0}}
  - {label: no similar items, settings: {item_neighbours: 0}}
  - {label: no similar users, settings: {user_neighbours: 0}}
  - {label: no second hop, settings: {second_hop_items: 0}}
  - {label: no spectrum, settings: {spectral_rank: 0}}
  - {label: no ALS factors, settings: {als_factors: 0}}
  - {label: no regression, settings: {regression_items: 0}}
  - {label: no embeddings, settings: {embeddings_below: 0.0}}
  - {label: no links, settings: {use_links: false}}
  - {label: no categories, settings: {use_categories: false}}
