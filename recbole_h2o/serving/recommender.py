"""The Python interface of a trained model, in the dataset's ids."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from logging import getLogger
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse as sp

from recbole_h2o import errors
from recbole_h2o.data.graphs import build_binary_matrix
from recbole_h2o.data.sequences import Sequences
from recbole_h2o.errors import UserError
from recbole_h2o.inference.pipeline import InferencePipeline
from recbole_h2o.inference.profiles import build_indicator_row
from recbole_h2o.inference.request import Request, build_held_out_query, build_query
from recbole_h2o.inference.reranking import Reranker
from recbole_h2o.ops.scoring import Encoded, Query, Scorer, SeenMode
from recbole_h2o.ops.slicing import select_rows
from recbole_h2o.serving.bundle import validate_bundle_destination, write_bundle
from recbole_h2o.serving.exclusions import Exclusions, resolve_exclusions
from recbole_h2o.serving.frames import convert_to_frame
from recbole_h2o.serving.ids import IdMap, Ids, UnknownIds, normalize_ids, normalize_pairs, normalize_sequence
from recbole_h2o.serving.item_catalog import ItemCatalog
from recbole_h2o.serving.list_cache import ListCache
from recbole_h2o.serving.query_time import Timestamp, parse_timestamp
from recbole_h2o.serving.similarity import iter_similar_item_tables, iter_similar_user_tables
from recbole_h2o.serving.snapshot import Snapshot
from recbole_h2o.serving.tables import TableBuilder
from recbole_h2o.settings.rules import Rules, parse_rules


class _UserBatch(NamedTuple):
    """The users of a call, as the per-user fields of a Request."""

    ids: pa.Array  # as given; null for an anonymous user
    users: np.ndarray
    baskets: Sequences | None  # None if no user has a known item
    friends: sp.csr_array | None = None


class Stream(Iterator[pa.Table]):
    """Tables of complete lists. `unknown` and `notes` are final before the first table is computed."""

    def __init__(
        self, tables: Iterator[pa.Table], unknown: UnknownIds, is_allowed: np.ndarray | None = None
    ) -> None:
        self._tables, self.unknown, self.notes = tables, unknown, unknown.notes
        self.allowed_item_count = None if is_allowed is None else int(np.count_nonzero(is_allowed))
        if is_allowed is not None and not self.allowed_item_count:
            self.notes.append(f"0 of {len(is_allowed) - 1:,} items pass the category and item filters.")

    def __next__(self) -> pa.Table:
        return next(self._tables)

    def to_frame(self) -> pd.DataFrame:
        for note in self.notes:
            getLogger(__name__).warning(note)
        frame = convert_to_frame(pa.concat_tables(self))
        frame.attrs["unknown"] = self.unknown.counts
        frame.attrs["allowed_item_count"] = self.allowed_item_count
        return frame


class Recommender:
    """A trained model, as `recbole_h2o.load` returns it. It scores on the CPU."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.description = snapshot.description
        self._snapshot, self._data, self._model = snapshot, snapshot.data, snapshot.model
        self._users, self._items = IdMap("user", self._data.users), ItemCatalog(self._data)

    @cached_property
    def _pipeline(self) -> InferencePipeline:
        return InferencePipeline(self._data, self._model, lambda: self._snapshot.scorer)

    @cached_property
    def _list_cache(self) -> ListCache:
        def build_request(users: np.ndarray, seen: SeenMode) -> Request:
            query = self._build_query(seen, None)
            return self._build_unfiltered_request(users, query, self._get_seen_items(query)[users])

        return ListCache(self._data, self._pipeline, build_request, self._snapshot.stored_lists)

    @cached_property
    def _default_query(self) -> Query:
        return build_query(self._data)

    @property
    def _tables(self) -> TableBuilder:
        return TableBuilder(self._pipeline, self._users, self._items)

    @property
    def users(self) -> list[str]:
        return self._data.users[1:]

    @property
    def items(self) -> list[str]:
        return self._data.served_items[1:]

    @property
    def product_columns(self) -> list[str]:
        """The names that `rules` and `columns` accept."""
        return self._items.product_columns

    @property
    def products(self) -> pd.DataFrame:
        """The title and the product columns of each item, indexed by id."""
        return self._items.build_product_table().to_pandas().set_index("item_id")

    def export(self, folder: str | Path, *, store_lists: bool = True) -> None:
        """Write a bundle to the new or empty directory `folder`.

        store_lists: include each user's top 100, so that their first request is as fast as later ones.
        """
        validate_bundle_destination(directory := Path(folder).expanduser())
        self._snapshot.collect_weights()  # It rejects a model that cannot be exported, before the slow step.
        stored_lists = self._list_cache.get_all_lists() if store_lists else None
        write_bundle(replace(self._snapshot, stored_lists=stored_lists), directory)

    def recommend(self, users: Ids | None = None, **options: Any) -> pd.DataFrame:
        """Return a row for each recommendation, or each attribution. `stream` lists the `options`."""
        return self.stream(users, **options).to_frame()

    def stream(
        self,
        users: Ids | None = None,
        *,
        all_users: bool = False,
        history: Ids | None = None,
        friends: Ids | None = None,
        baskets: Mapping[Any, Ids] | None = None,
        k: int = 10,
        categories: Ids | None = None,
        items: Ids | None = None,
        exclude_items: Ids = (),
        exclusions: Exclusions | None = None,
        rules: Rules | Mapping[str, Any] | None = None,
        columns: Ids = (),
        seen: SeenMode | None = None,
        at: Timestamp | None = None,
        as_evaluated: Literal["valid", "test"] | None = None,
        explain: bool = False,
        strict: bool = False,
    ) -> Stream:
        """Return the rows of `recommend` as Arrow tables of complete lists. Arguments are validated at once.

        users, all_users: known users, by id.
        history, friends: one anonymous user; `history=[]` gets popular items.
        users with history: `history` is a basket that is added to each user's training items.
        baskets: the basket of each of many users, known or new, by id.
            A sequential model reads `history` and each basket in the given order, oldest first.
        categories, items, exclude_items: recommend only items in any of, only among, and none of these.
        exclusions: the items not to recommend to each user: a dict by user id, or a table of user and item.
        rules: caps, boosts and diversity. The default is the run's setting `rules`, and {} is none.
        columns: the product columns to add to the output.
        seen: exclude or include each user's own items, or list only those. The default is as in training.
        at: the query's time, or "now", for a model that reads it. The default is the end of training.
        as_evaluated: exclude only the items that evaluation excludes for this split, not all seen items.
        explain: attribute each score to its sources, in the columns source, via and contribution.
        strict: raise UserError for an unknown id, and for filters that no item passes.
        """
        has_profile = history is not None or friends is not None
        is_anonymous = has_profile and (users is None or friends is not None)
        if (users is not None) + all_users + is_anonymous + (baskets is not None) != 1:
            raise UserError(
                "Give exactly one of: users, all_users, baskets, or a new user's history and friends."
            )
        if as_evaluated and (has_profile or baskets is not None):
            raise UserError("A new user or a basket was never evaluated, so as_evaluated does not apply.")
        if as_evaluated and (seen is not None or at is not None):
            raise UserError("as_evaluated sets seen and at as the evaluation did. Leave them out.")
        if is_anonymous and seen == "only":
            raise UserError("A new user has no earlier items, so seen cannot be 'only'. Give known users.")
        if exclusions is not None and is_anonymous:
            raise UserError("exclusions are by user id, and a new user has none. Give exclude_items.")
        if explain and not self._model.overrides_method("explain"):
            raise UserError(f"{self.description.model} cannot explain its scores. Leave out --explain.")
        _validate_k(k)
        unknown = UnknownIds(strict)
        is_allowed = self._items.build_filter(categories, items, exclude_items, unknown)
        if as_evaluated:
            is_allowed[len(self._data.items) :] = False
        if baskets is not None:
            batch = self._resolve_baskets(baskets, unknown)
        elif is_anonymous:
            batch = self._resolve_anonymous_user(history, friends, unknown)
        else:
            batch = self._resolve_users(users, history, unknown)
        query = self._build_evaluated_query(as_evaluated) if as_evaluated else self._build_query(seen, at)
        excluded_items = resolve_exclusions(exclusions, batch.ids, self._users, self._items, unknown)
        rules = parse_rules((self._data.rules or None) if rules is None else rules)
        # Evaluation does not see the categories that are dated in the test window.
        reranker = (
            Reranker(rules, self._data) if rules and as_evaluated else self._items.build_reranker(rules)
        )
        k = min(int(k), max(allowed_item_count := int(np.count_nonzero(is_allowed)), 1))
        builder = TableBuilder(self._pipeline, self._users, self._items.with_output_columns(columns))
        has_context = any(value is not None for value in (batch.baskets, batch.friends, at, as_evaluated))
        if len(batch.users) == 1 and allowed_item_count and not (has_context or explain):
            user = int(batch.users[0])
            if top_k := self._list_cache.select_top_k(
                user, query.seen, k, is_allowed, excluded_items, reranker
            ):
                table = builder.build_table(top_k, batch.ids, builder.has_basis(batch.users))
                return Stream(iter([table]), unknown, is_allowed)
        seen_items = (
            self._data.get_excluded_pairs(as_evaluated) if as_evaluated else self._get_seen_items(query)
        )
        request = Request(
            batch.users,
            seen_items=select_rows(seen_items, batch.users),
            baskets=self._build_basket_matrix(batch.baskets),
            basket_sequences=batch.baskets,
            friends=batch.friends,
            allowed_items=is_allowed,
            impute_cold_items=not as_evaluated or self._data.ranks_new_items,
            query=query,
            excluded_items=excluded_items,
            reranker=reranker,
        )
        skips_cache = has_context or len(batch.users) == 1  # A single user's cached list was tried above.
        iter_top_k = (self._pipeline if skips_cache else self._list_cache).iter_top_k
        request = request if allowed_item_count else request[:0]
        tables = builder.iter_tables(request, batch.ids, k, explain, iter_top_k)
        return Stream(tables, unknown, is_allowed)

    def similar_to(self, ids: Ids | None = None, **options: Any) -> pd.DataFrame:
        """Return the related items of each of `ids`, or of every item. `stream_similar` has the `options`."""
        return self.stream_similar(ids, **options).to_frame()

    def stream_similar(
        self,
        ids: Ids | None = None,
        *,
        k: int = 10,
        categories: Ids | None = None,
        items: Ids | None = None,
        exclude_items: Ids = (),
        rules: Rules | Mapping[str, Any] | None = None,
        columns: Ids = (),
        strict: bool = False,
    ) -> Stream:
        """Return the rows of `similar_to` as Arrow tables. See `stream`. By default there are no `rules`."""
        _validate_k(k)
        unknown = UnknownIds(strict)
        is_allowed = self._items.build_filter(categories, items, exclude_items, unknown)
        query_items = self._items.resolve_ids(self.items if ids is None else ids, "similar_to", unknown)
        catalog, reranker = (
            self._items.with_output_columns(columns),
            self._items.build_reranker(parse_rules(rules)),
        )
        tables = iter_similar_item_tables(
            self._data, catalog, query_items[query_items > 0], is_allowed, int(k), reranker
        )
        return Stream(tables, unknown, is_allowed)

    def score_pairs(self, pairs: Iterable[Any], **options: Any) -> pd.DataFrame:
        """Return a row with the score of each (user, item) of `pairs`. `stream_scores` has the `options`."""
        return self.stream_scores(pairs, **options).to_frame()

    def stream_scores(
        self, pairs: Iterable[Any], *, at: Timestamp | None = None, strict: bool = False
    ) -> Stream:
        """Return the rows of `score_pairs` as Arrow tables, in the order of `pairs`.

        pairs: (user, item) tuples, or a table with these two columns. An unknown item's score is null.
        """
        unknown = UnknownIds(strict)
        user_ids, item_ids = normalize_pairs(pairs, self._users, self._items)
        users = self._users.get_indices(user_ids, "users", unknown)
        items = self._items.get_indices(item_ids, "pairs", unknown)
        request = self._build_unfiltered_request(users, self._build_query("include", at))
        return Stream(iter([self._tables.build_pair_table(request, items, user_ids, item_ids)]), unknown)

    def recommend_users(self, ids: Ids, **options: Any) -> pd.DataFrame:
        """Return the users who are most likely to choose each item of `ids`. See `stream_users`."""
        return self.stream_users(ids, **options).to_frame()

    def stream_users(
        self,
        ids: Ids,
        *,
        k: int = 10,
        seen: SeenMode | None = None,
        at: Timestamp | None = None,
        strict: bool = False,
    ) -> Stream:
        """Return the rows of `recommend_users` as Arrow tables. The options are those of `stream`."""
        _validate_k(k)
        unknown, query = UnknownIds(strict), self._build_query(seen, at)
        items = self._items.resolve_ids(ids, "users_for", unknown)
        users = np.flatnonzero(~self._pipeline.cold_users.is_cold)[1:]
        request = self._build_unfiltered_request(users, query, self._get_seen_items(query)[users])
        activity = self._data.graphs.recency.sum(axis=1)
        table = self._tables.build_user_table(request, items[items > 0], int(k), activity)
        return Stream(iter([table]), unknown)

    def similar_users(self, ids: Ids | None = None, **options: Any) -> pd.DataFrame:
        """Return the users who share most items with each of `ids`, or with every user."""
        return self.stream_similar_users(ids, **options).to_frame()

    def stream_similar_users(self, ids: Ids | None = None, *, k: int = 10, strict: bool = False) -> Stream:
        """Return the rows of `similar_users` as Arrow tables. The options are those of `stream`."""
        _validate_k(k)
        unknown = UnknownIds(strict)
        users = self._users.resolve_ids(self.users if ids is None else ids, "similar_users", unknown)
        return Stream(iter_similar_user_tables(self._data, self._users, users[users > 0], int(k)), unknown)

    def user_vectors(self) -> pd.DataFrame:
        """Return the embedding of each trained user, or of each of their interests, indexed by id."""
        queries = self._get_embeddings().queries
        interests = queries[:, : max(queries.shape[1] // 2, 1)].numpy()  # Any second half holds their gates.
        users = np.flatnonzero(~self._pipeline.cold_users.is_cold)[1:]
        frame = _build_vector_frame(
            "user_id", self._users, users.repeat(interests.shape[1]), interests[users]
        )
        if interests.shape[1] > 1:
            frame.insert(0, "interest", np.tile(np.arange(1, 1 + interests.shape[1]), len(users)))
        return frame

    def item_vectors(self) -> pd.DataFrame:
        """Return the embedding of each trained item, indexed by id."""
        items = np.flatnonzero(self._pipeline.cold_items.is_trained)
        return _build_vector_frame("item_id", self._items, items, self._get_embeddings().items.numpy()[items])

    def _get_embeddings(self) -> Encoded:
        if (vectors := self._snapshot.scorer.get_embeddings()) is None:
            raise UserError(f"{self.description.model} does not score with vectors, so it has none to give.")
        return vectors

    def _build_query(self, seen: SeenMode | None, at: Timestamp | None) -> Query:
        if seen is not None and seen not in get_args(SeenMode):
            raise errors.make_unknown_name_error("value of seen", str(seen), get_args(SeenMode))
        if at is None:
            return self._default_query._replace(seen=seen or self._default_query.seen)
        if not self._data.events or type(self._snapshot.scorer).for_query is Scorer.for_query:
            raise UserError(f"This {self.description.model} does not read the query's time. Leave out --at.")
        return build_query(self._data, seen, parse_timestamp(at, self._data.graphs.default_query_timestamp))

    def _build_evaluated_query(self, split_name: str) -> Query:
        if split_name not in ("valid", "test"):
            raise errors.make_unknown_name_error("split", split_name, ["valid", "test"])
        if not self._data.get_targets(split_name).nnz:
            raise UserError(
                f"This model has no {split_name} interactions held out, so it was not evaluated on any."
            )
        return build_held_out_query(self._data, split_name)

    def _build_unfiltered_request(
        self, users: np.ndarray, query: Query, seen_items: sp.csr_array | None = None
    ) -> Request:
        is_allowed = np.arange(len(self._items.ids)) > 0
        return Request(users, seen_items, allowed_items=is_allowed, impute_cold_items=True, query=query)

    def _get_seen_items(self, query: Query) -> sp.csr_array:
        if query.seen == "only":  # A pair that a filter dropped, such as a low rating, is not offered again.
            return self._data.graphs.get_or_compute("all interactions", self._data.get_all_interactions)
        return self._data.graphs.get_or_compute("seen pairs", self._data.get_seen_pairs)

    def _resolve_users(self, users: Ids | None, history: Ids | None, unknown: UnknownIds) -> _UserBatch:
        """Return `users`, or all users if it is None, each with `history` as their basket."""
        if users is None:
            user_ids, indices = self._users.ids[1:], np.arange(1, len(self._users.ids))
        else:
            user_ids = normalize_ids(users, "users", self._users)
            indices = self._users.get_indices(user_ids, "users", unknown)
        basket = None if history is None else self._resolve_sequences([history], "history", unknown)
        baskets = None if basket is None else basket[np.zeros(len(indices), dtype=int)]
        return _UserBatch(pa.array(user_ids, pa.large_string()), indices, baskets)

    def _resolve_anonymous_user(
        self, history: Ids | None, friends: Ids | None, unknown: UnknownIds
    ) -> _UserBatch:
        basket = self._resolve_sequences([history], "history", unknown)
        links = _resolve_row(self._users, friends, "friends", unknown)
        has_friends = links is not None or "friends" in unknown.ids
        if has_friends and not (self._model.uses_friends and self._data.links.nnz):
            raise UserError(
                f"This {self.description.model} was trained without links, so it cannot use friends."
            )
        return _UserBatch(pa.array([None], pa.large_string()), np.zeros(1, dtype=np.int64), basket, links)

    def _resolve_baskets(self, baskets: Mapping[Any, Ids], unknown: UnknownIds) -> _UserBatch:
        user_ids = (
            normalize_ids(list(baskets), "baskets", self._users) if isinstance(baskets, Mapping) else None
        )
        if user_ids is None or len(user_ids) != len(baskets):
            raise UserError("baskets must be a dict from each user's id, given once, to their items.")
        sequences = self._resolve_sequences(baskets.values(), "baskets", unknown)
        return _UserBatch(pa.array(user_ids, pa.large_string()), self._users.lookup(user_ids), sequences)

    def _resolve_sequences(
        self, baskets: Iterable[Ids | None], argument: str, unknown: UnknownIds
    ) -> Sequences | None:
        """Return the known items of each of `baskets`, in order and with repeats, or None if none has any."""
        item_ids = [normalize_sequence(basket, argument, self._items) for basket in baskets]
        items = self._items.get_indices([item for basket in item_ids for item in basket], argument, unknown)
        if not np.count_nonzero(items):
            return None
        return Sequences(np.cumsum([0, *map(len, item_ids)]), items).select_items(items > 0)

    def _build_basket_matrix(self, baskets: Sequences | None) -> sp.csr_array | None:
        if not baskets:
            return None
        if len(baskets) == 1:
            return build_indicator_row(baskets.items, len(self._items.ids))
        return build_binary_matrix(baskets.rows, baskets.items, (len(baskets), len(self._items.ids)))


def _resolve_row(id_map: IdMap, ids: Ids | None, argument: str, unknown: UnknownIds) -> sp.csr_array | None:
    """Return the indicator row of the known `ids`, or None if there are none."""
    indices = id_map.resolve_ids(ids, argument, unknown)
    return build_indicator_row(indices[indices > 0], len(id_map.ids)) if indices.any() else None


def _validate_k(k: int) -> None:
    if isinstance(k, bool) or not isinstance(k, Integral) or k < 1:
        raise UserError(f"k cannot be {k!r}: it must be a positive integer.")


def _build_vector_frame(name: str, id_map: IdMap, indices: np.ndarray, vectors: np.ndarray) -> pd.DataFrame:
    index = pd.Index(id_map.ids.take(indices).to_pandas(), name=name)
    return pd.DataFrame(vectors.reshape(len(indices), vectors.shape[-1]), index).add_prefix("v")
