"""The tests that every model should pass. To run them on a custom model with pytest:

class TestMine(ContractTests):
    model = Mine
"""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar
from unittest import SkipTest

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from pandas.testing import assert_frame_equal
from recbole.data.interaction import Interaction
from recbole.utils import ModelType
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import recbole_h2o
from recbole_h2o import experiment
from recbole_h2o.data.loading import load_data
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.data.splitting import SPLIT_NAMES
from recbole_h2o.evaluation.scorers import build_scorer
from recbole_h2o.inference.request import build_held_out_query
from recbole_h2o.integration.config import get_user_settings
from recbole_h2o.integration.model_spec import ModelLike, ModelSpec, find_model
from recbole_h2o.models import GraphModel
from recbole_h2o.storage.results import RANKINGS_FILE, Epoch, Rankings, RunResult
from recbole_h2o.tuning.space import load_space


class _InterruptedError(Exception):
    pass


class ContractTests:
    """Subclass this and set `model`. The tests train on the bundled dataset `sample`, on the CPU.

    For a model that reads ordered histories, each user's latest interactions are the held-out ones.
    """

    model: ClassVar[ModelLike]
    settings: ClassVar[dict[str, Any]] = {}
    epochs_to_learn: ClassVar[int] = 30  # to exceed Pop's validation Recall@20
    is_personalized: ClassVar[bool] = True  # False for one ranking for all users, which cannot beat Pop

    _temporary_directory: ClassVar[tempfile.TemporaryDirectory[str]]
    _model_spec: ClassVar[ModelSpec]
    _data: ClassVar[PreparedData]
    _result: ClassVar[RunResult]

    @classmethod
    def setup_class(cls) -> None:
        cls._temporary_directory, cls._model_spec = tempfile.TemporaryDirectory(), find_model(cls.model)
        cls._data = load_data(cls._build_config().final_config_dict)
        cls._result = experiment.run(cls._build_config(), cls._data)

    @classmethod
    def teardown_class(cls) -> None:
        cls._temporary_directory.cleanup()

    @classmethod
    def _uses_sequences(cls) -> bool:
        model = cls._model_spec.source_class
        return getattr(model, "uses_sequences", False) or getattr(model, "type", None) == ModelType.SEQUENTIAL

    @classmethod
    def _build_config(cls, **settings: Any) -> Any:
        fixed_settings = {
            "epochs": 2,
            "use_gpu": False,
            "checkpoint_dir": tempfile.mkdtemp(dir=cls._temporary_directory.name),
        }
        is_split_by_time = (
            cls._uses_sequences() and "data_path" not in settings
        )  # That copy stores its split.
        split_settings = {"eval_args": {"order": "TO"}} if is_split_by_time else {}
        return experiment.configure(
            cls._model_spec, "sample", overrides=split_settings | cls.settings | fixed_settings | settings
        )

    def _load_model(self) -> Any:
        return experiment.open_run(Path(self._result.run_dir), self._model_spec)[0]

    def _load_recommender(self, directory: str | Path | None = None) -> Any:
        return recbole_h2o.load(
            directory or self._result.run_dir,
            self._model_spec.source_class if self._model_spec.digest else None,
        )

    def test_validation_recall_exceeds_popularity(self) -> None:
        """A failure means that the model has learned no more than item popularity."""
        overrides = {
            "use_gpu": False,
            "checkpoint_dir": self._temporary_directory.name,
            "valid_metric": "Recall@20",
        }
        pop_config = experiment.configure("Pop", "sample", overrides=overrides)
        pop_recall = experiment.run(pop_config, self._data, test=False, reuse=True).best_valid_score
        assert pop_recall is not None
        min_recall = pop_recall * (1.1 if self.is_personalized else 0.9)
        epoch_limits = {"epochs": self.epochs_to_learn, "stopping_step": self.epochs_to_learn}
        config = self._build_config(valid_metric="Recall@20", **epoch_limits)

        def interrupt_above_min_recall(epoch: Epoch) -> None:
            if epoch.valid_result and epoch.valid_result["recall@20"] > min_recall:
                raise _InterruptedError

        try:
            best_recall = experiment.run(
                config, self._data, test=False, on_epoch=interrupt_above_min_recall
            ).best_valid_score
        except _InterruptedError:
            return
        raise AssertionError(
            f"Recall@20 reached {best_recall:.3f} with epochs_to_learn={self.epochs_to_learn}, "
            f"and must exceed {min_recall:.3f}. Pop's is {pop_recall:.3f}."
        )

    def test_gradient_steps_lower_the_loss(self) -> None:
        """Graph propagation alone can beat Pop, so the control has the same batches and no weight update."""
        if len(self._result.history) == 1:
            raise SkipTest("A closed-form model takes no gradient step.")
        with register_optimizer_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad()):
            control_loss = experiment.run(self._build_config(), self._data, test=False).history[-1].loss
        loss = self._result.history[-1].loss
        assert loss < control_loss, f"The loss is {loss} with weight updates, and {control_loss} without."

    @torch.no_grad()
    def test_predict_is_repeatable_and_matches_full_sort_predict(self) -> None:
        """A failure means that the two protocols measure different models, or that dropout stays on."""
        model, users = self._load_model(), torch.arange(1, 30)
        items = 1 + 7 * users % (model.n_items - 1)
        pairs = Interaction({model.USER_ID: users, model.ITEM_ID: items})
        scores = model.predict(pairs).flatten()
        assert_close(model.predict(pairs).flatten(), scores)
        try:
            full_scores = model.full_sort_predict(Interaction({model.USER_ID: users})).view(len(users), -1)
        except NotImplementedError:
            return
        assert_close(full_scores[users - 1, items], scores, rtol=1e-3, atol=1e-4)

    def test_resumed_run_matches_uninterrupted_run(self) -> None:
        """A failure means unseeded randomness, or state that a checkpoint or `fit` does not store."""

        def interrupt_at_last_epoch(epoch: Epoch) -> None:
            if epoch.epoch == self._result.history[-1].epoch:  # A closed-form model has one epoch.
                raise _InterruptedError

        config = self._build_config()
        try:
            experiment.run(config, self._data, on_epoch=interrupt_at_last_epoch)
        except _InterruptedError:
            assert experiment.run(config, self._data).test_result == self._result.test_result
        else:
            raise AssertionError("The run ended before its last epoch, so it was not interrupted.")

    def test_scores_ignore_held_out_interactions(self) -> None:
        """A RecBole class can reach them through its dataset, and through the files in `data_path`."""
        if issubclass(self._model_spec.source_class, GraphModel):
            raise SkipTest("A GraphModel receives only the training interactions.")
        assert_close(
            self._compute_scores(item_offset=1),
            self._compute_scores(item_offset=0),
            msg="The scores changed when only the validation and test interactions did.",
        )

    def _compute_scores(self, item_offset: int) -> torch.Tensor:
        """Train for one epoch on files in which each held-out item column is rotated by `item_offset`."""
        directory = Path(tempfile.mkdtemp(dir=self._temporary_directory.name), "sample")
        shutil.copytree(
            self._build_config()["data_path"], directory, ignore=shutil.ignore_patterns("*.inter")
        )
        interactions = self._data.event_table.select_interactions()
        for index, split in enumerate(SPLIT_NAMES):
            events = interactions.select_split(index)
            users, items = events.users, events.items
            items = items if split == "train" else np.roll(items, item_offset)
            columns = {
                "user_id:token": np.array(self._data.users)[users],
                "item_id:token": np.array(self._data.items)[items],
                "rating:float": 1,
                **({} if events.positions is None else {"timestamp:float": events.positions}),
            }
            pd.DataFrame(columns).to_csv(directory / f"sample.{split}.inter", sep="\t", index=False)
        result = experiment.run(self._build_config(data_path=str(directory.parent), epochs=1), test=False)
        model = experiment.open_run(Path(result.run_dir), self._model_spec)[0]
        with torch.no_grad():
            return build_scorer(model).scores(torch.arange(model.n_users))

    @torch.no_grad()
    def test_scores_read_the_ordered_history_of_the_query(self) -> None:
        """A failure means that the scorer reads `graphs.sequences` in place of the query's, or no order."""
        if not self._uses_sequences():
            raise SkipTest("The model does not declare uses_sequences.")
        scorer, users = build_scorer(self._load_model()), torch.arange(1, 30)
        valid_scores, test_scores = (
            scorer.for_query(build_held_out_query(self._data, split)).scores(users)
            for split in ("valid", "test")
        )
        assert not torch.equal(valid_scores, test_scores), "The test query ignores the validation items."
        recommender, history = self._load_recommender(), self._data.items[1:6]
        forward, backward = (recommender.recommend(history=items) for items in (history, history[::-1]))
        assert not forward.equals(backward), "Reversing a request's history changes no score."

    def test_trains_without_links_and_categories(self) -> None:
        links = sp.csr_array(self._data.links.shape, dtype=np.float32)
        interactions_only = replace(self._data, links=links, relations={}, _cache={})
        assert experiment.run(self._build_config(epochs=1), interactions_only).test_result

    def test_served_recommendations_match_evaluated_ones(self) -> None:
        rankings = Rankings.load(Path(self._result.run_dir) / RANKINGS_FILE)
        users = [self._data.users[user] for user in rankings.users]
        served = self._load_recommender().recommend(users, k=rankings.items.shape[1], as_evaluated="test")
        # Rounding may swap near ties.
        assert np.mean(served["item_id"] == np.array(self._data.items)[rankings.items.ravel()]) > 0.98

    def test_serves_fold_in_users_from_run_and_bundle(self) -> None:
        recommender, history = self._load_recommender(), self._data.items[1:6]
        assert len(recommender.recommend(history=history, k=5)) == 5
        if issubclass(self._model_spec.source_class, GraphModel):
            directory = Path(self._temporary_directory.name, "bundle")
            recommender.export(directory, store_lists=False)  # Stored lists would hide wrong weights.
            bundle = self._load_recommender(directory)
            for request in ({"all_users": True}, {"history": history}):
                assert_frame_equal(bundle.recommend(**request), recommender.recommend(**request), atol=1e-5)

    def test_search_space_is_valid(self) -> None:
        if self._model_spec.space:
            assert load_space(self._model_spec, get_user_settings(self._build_config()))
