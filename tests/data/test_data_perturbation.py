import numpy as np
import pytest

from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.perturbation import PERTURBATION_KEYS, perturb_data
from recbole_h2o.data.prepared import PreparedData
from recbole_h2o.errors import UserError


@pytest.fixture(scope="module", params=[True, False])
def clean(request, tmp_path_factory):
    """A dataset with repeats. The parameter sets both `exclude_seen` and `undirected_net`."""
    directory, rng = tmp_path_factory.mktemp("data") / "noise", np.random.default_rng(0)
    directory.mkdir()
    rows = [f"{user}\t{item}\t{time}\n" for time, (user, item) in enumerate(rng.integers(20, size=(200, 2)))]
    links = [f"{source}\t{target}\n" for source, target in rng.integers(20, size=(50, 2))]
    (directory / "noise.inter").write_text("user_id:token\titem_id:token\ttimestamp:float\n" + "".join(rows))
    (directory / "noise.net").write_text("source_id:token\ttarget_id:token\n" + "".join(links))
    settings = dict.fromkeys(("exclude_seen", "undirected_net"), request.param)
    return open_dataset("noise", directory.parent, eval_args={"order": "TO", "group_by": "none"}, **settings)


def perturb(data, **settings):
    return perturb_data(data, dict.fromkeys((*PERTURBATION_KEYS, "perturbation_seed"), 0) | settings)


def get_pairs(matrix):
    assert (matrix.data == 1).all()
    return set(zip(*matrix.nonzero(), strict=True))


def test_only_training_interactions_change(clean, tmp_path):
    data = perturb(clean, drop_interactions=0.3, add_interactions=0.5)
    before, after = get_pairs(clean.splits["train"]), get_pairs(data.splits["train"])
    assert (len(before - after), len(after - before)) == (round(0.3 * len(before)), round(0.5 * len(before)))
    assert not (after - before) & get_pairs(clean.get_all_interactions())
    assert min(min(pair) for pair in after) > 0
    data.save(tmp_path / "data.safetensors")
    stored = PreparedData.load(tmp_path / "data.safetensors")
    assert stored.fingerprint == data.fingerprint != clean.fingerprint
    for variant, name in (
        (stored, "valid"),
        (stored, "test"),
        (stored.with_validation_in_training(), "test"),
    ):
        for method in (PreparedData.get_targets, PreparedData.get_history_before):
            assert get_pairs(method(variant, name)) == get_pairs(method(clean, name))
        expected = get_pairs(clean.get_history_before(name)) | after if clean.exclude_seen else set()
        assert get_pairs(variant.get_excluded_pairs(name)) == expected


def test_links_keep_their_symmetry_and_gain_no_self_link(clean):
    before, after = get_pairs(clean.links), get_pairs(perturb(clean, drop_links=0.2, add_links=1).links)
    assert abs(len(before - after) - 0.2 * len(before)) <= 1 and len(after - before) == len(before)
    assert all(source != target and min(source, target) > 0 for source, target in after)
    assert (after == {pair[::-1] for pair in after}) == clean.exclude_seen


@pytest.mark.parametrize("key", PERTURBATION_KEYS)
def test_a_seed_gives_nested_changes(clean, key):
    def find_changes(fraction, seed):
        data = perturb(clean, **{key: fraction}, perturbation_seed=seed)
        if key.endswith("links"):
            return get_pairs(data.links) ^ get_pairs(clean.links)
        return get_pairs(data.splits["train"]) ^ get_pairs(clean.splits["train"])

    assert set() < find_changes(0.2, 1) < find_changes(0.6, 1) != find_changes(0.6, 2)


def test_impossible_fractions_are_rejected(clean):
    for key, fraction in (("add_interactions", 3), ("add_links", 20), ("drop_interactions", 0.999)):
        with pytest.raises(UserError, match=key):
            perturb(clean, **{key: fraction})
