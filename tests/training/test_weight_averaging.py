import pytest
import torch
from torch.testing import assert_close

from recbole_h2o import experiment
from recbole_h2o.training.weight_averaging import WeightAverage


def test_training_continues_from_the_raw_weights_and_leaves_the_average_in_the_model():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    average, averages = WeightAverage(model, decay=0.25), []
    for epoch in range(3):
        with average.use_raw_weights(epoch):
            assert model.weight.item() == 6 * epoch
            model.weight.data += 6
        averages.append(model.weight.item())
    assert averages == pytest.approx([6, 6 / 6 + 12 * 5 / 6, 11 / 4 + 18 * 3 / 4])


def test_an_averaged_run_resumes_exactly_and_trains_as_an_unaveraged_one():
    def make_config(directory, decay):
        settings = {"epochs": 5, "weight_averaging": decay, "checkpoint_dir": directory}
        return experiment.configure("BPR", "sample", overrides=settings)

    def interrupt(epoch):
        if epoch.epoch == 4:
            raise KeyboardInterrupt

    uninterrupted, unaveraged = (
        experiment.run(make_config("uninterrupted", 0.9)),
        experiment.run(make_config("unaveraged", 0.0)),
    )
    with pytest.raises(KeyboardInterrupt):
        experiment.run(make_config("resumed", 0.9), on_epoch=interrupt)
    resumed = experiment.run(make_config("resumed", 0.9))
    for other in (resumed, unaveraged):
        assert_close(
            [epoch.loss for epoch in other.history],
            [epoch.loss for epoch in uninterrupted.history],
            rtol=0,
            atol=0,
        )
    scores = [[epoch.valid_result for epoch in run.history] for run in (uninterrupted, resumed, unaveraged)]
    assert scores[0] == scores[1] != scores[2]
