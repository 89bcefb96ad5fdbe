"""The definition of the business rules in docs/rules.md, for one list, in plain Python."""


def compute_percentile(column, item, is_reversed):
    if column[item] is None:
        return 0
    sign = -1 if is_reversed else 1
    values = [sign * value for value in column.values() if value is not None]
    lower_count = sum(value < sign * column[item] for value in values)
    return lower_count and lower_count / sum(value < max(values) for value in values)


def rerank(scores, k, columns, max_per=(), boost=(), diversity=0, diversity_by="category"):
    """`scores` has each eligible item's score, in the model's order. `columns[name][item]` is a cell."""
    selected = []

    def count_occurrences(name, item):
        """Return, for each value of `item`, how many selected items have it."""
        return [
            sum(value in (columns[name][other] or ()) for other in selected)
            for value in columns[name][item] or ()
        ]

    ranks = {item: 1 + sum(other > score for other in scores.values()) for item, score in scores.items()}
    boosts = dict.fromkeys(scores, 1)
    for name in boost:
        for item in scores:
            boosts[item] *= 1 + abs(boost[name]) * compute_percentile(columns[name], item, boost[name] < 0)

    def compute_key(item):
        shared_count = sum(count_occurrences(diversity_by, item)) if diversity else 0
        return ranks[item] * (1 + diversity * shared_count) / boosts[item]

    while len(selected) < k:
        eligible = [
            item
            for item in scores
            if item not in selected
            and all(count < max_per[name] for name in max_per for count in count_occurrences(name, item))
        ]
        if not eligible:
            break
        selected.append(min(eligible, key=compute_key))
    return selected
