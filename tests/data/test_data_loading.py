"""Loading and splitting atomic files, including the inputs that upstream RecBole mishandles."""

from pathlib import Path

import numpy as np
import pytest
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.data.dataset import Dataset
from recbole.quick_start import run_recbole
from run_helpers import (
    ID_HEADER,
    configure_model,
    get_id_pairs,
    make_id_pairs,
    run_model,
    write_atomic_file,
    write_split,
)

from recbole_h2o.data.loading import open_dataset
from recbole_h2o.data.splitting import SPLIT_NAMES
from recbole_h2o.errors import UserError

LINK_HEADER = "source_id:token target_id:token"


def get_all_pairs(data):
    return set().union(*(get_id_pairs(data, split_name) for split_name in SPLIT_NAMES))


def get_categories(data, item):
    relation = data.relations["categories"]
    return {relation.labels[index] for index in relation.members[[data.items.index(item)]].indices}


def count_by_user(dataset):
    users, counts = np.unique(dataset.id2token("user_id", dataset["user_id"].numpy()), return_counts=True)
    return dict(zip(users.tolist(), counts.tolist(), strict=True))


@pytest.mark.parametrize(
    "split",
    [{"RS": [0.8, 0.1, 0.1]}, {"RS": [7, 1, 2]}, {"RS": [0.8, 0, 0.2]}]
    + [{"LS": mode} for mode in ("valid_and_test", "valid_only", "test_only")],
)
def test_each_user_has_recboles_split_sizes(split):
    write_atomic_file(
        "d", "inter", ID_HEADER, [(f"u{size}", f"i{item}") for size in range(1, 42) for item in range(size)]
    )
    plugin_splits, upstream = (
        create_dataset(configure_model("BPR", "d", upstream, eval_args={"split": split})).build()
        for upstream in (False, True)
    )
    assert type(upstream[0]) is Dataset
    assert list(map(count_by_user, plugin_splits)) == list(map(count_by_user, upstream))


def test_filters_keep_the_interactions_that_recbole_keeps():
    ratings = np.random.RandomState(0).randint(1, 6, 480)
    rows = [(*pair, rating) for pair, rating in zip(make_id_pairs(), ratings, strict=True)]
    write_atomic_file("d", "inter", f"{ID_HEADER} rating:float", rows)
    filters = {
        "val_interval": {"rating": "[3,inf)"},
        "user_inter_num_interval": "[5,inf)",
        "item_inter_num_interval": "(2,15)",
    }
    upstream = create_dataset(configure_model("BPR", "d", True, load_col=None, **filters))
    columns = (
        upstream.id2token(field, upstream.inter_feat[field].to_numpy()) for field in ("user_id", "item_id")
    )
    expected = set(zip(*columns, strict=True))
    assert 50 < len(expected) < 300
    assert get_all_pairs(create_dataset(configure_model("BPR", "d", **filters)).prepared) == expected


def test_a_repeated_pair_is_in_one_split():
    write_atomic_file("d", "inter", ID_HEADER, make_id_pairs() * 3)
    data = open_dataset("d")
    assert sum(data.splits[split_name].nnz for split_name in SPLIT_NAMES) == len(get_all_pairs(data)) == 480


def test_a_stored_split_takes_precedence_and_is_filtered_and_deduplicated():
    write_atomic_file("d", "inter", ID_HEADER, [("other", "rows")])
    train = [("a", "x"), ("a", "x"), ("a", "y"), ("b", "x"), ("lone", "x")]
    write_split("d", train, [("a", "x"), ("b", "y")], [("b", "y"), ("a", "z")])
    data = open_dataset("d", benchmark_filename=list(SPLIT_NAMES), user_inter_num_interval="[2,inf)")
    assert get_id_pairs(data, "train") == {("a", "x"), ("a", "y"), ("b", "x")}
    assert (get_id_pairs(data, "valid"), get_id_pairs(data, "test")) == ({("b", "y")}, {("a", "z")})
    assert data.repeats_across_splits == 2
    assert get_id_pairs(open_dataset("d", protocol="sampled"), "test") == {("a", "z")}


def test_the_split_depends_on_split_seed_and_not_on_seed():
    def fingerprint(model, **settings):
        return create_dataset(Config(model, "sample", config_dict=settings)).prepared.fingerprint

    first = fingerprint("BPR", seed=1, protocol="sampled")
    assert first == fingerprint("CoHet4Rec", seed=2, protocol="sampled")
    assert first != fingerprint("BPR", seed=1, protocol="sampled", split_seed=7)


def test_the_order_of_rows_changes_nothing():
    write_atomic_file("a", "inter", ID_HEADER, make_id_pairs())
    write_atomic_file("b", "inter", ID_HEADER, make_id_pairs()[::-1])
    assert open_dataset("a").fingerprint == open_dataset("b").fingerprint


def test_side_files_add_and_remove_no_user_or_item():
    write_atomic_file("d", "inter", ID_HEADER, make_id_pairs())
    without_side_files = open_dataset("d")
    write_atomic_file("d", "item", "item_id:token class:token_seq", [("i0", "A"), ("never_used", "B")])
    write_atomic_file("d", "net", LINK_HEADER, [("u0", "u1"), ("u0", "link_only")])
    data = open_dataset("d", load_col={"item": ["item_id", "class"]})
    assert (data.users, data.items) == (without_side_files.users, without_side_files.items)
    assert all(
        get_id_pairs(data, split_name) == get_id_pairs(without_side_files, split_name)
        for split_name in SPLIT_NAMES
    )
    assert data.links.nnz == 1


def test_timestamps_a_second_apart_stay_in_order():
    rows = [
        (f"u{user}", f"i{index}", 1_700_000_000 + index) for user in range(9) for index in (5, 4, 3, 2, 1)
    ]
    write_atomic_file("d", "inter", f"{ID_HEADER} timestamp:float", rows)
    data = open_dataset("d", protocol="sampled", eval_args={"order": "TO"})
    assert [{item for _, item in get_id_pairs(data, split_name)} for split_name in SPLIT_NAMES[1:]] == [
        {"i4"},
        {"i5"},
    ]


def test_only_the_rows_with_a_missing_id_are_dropped():
    write_atomic_file("d", "inter", ID_HEADER, [("", "x"), ("a", "x"), ("b", ""), ("b", "y"), ("c", "z")])
    write_atomic_file("d", "item", "item_id:token genre:token", [("x", ""), ("y", "G"), ("z",)])
    data = open_dataset("d")
    assert get_all_pairs(data) == {("a", "x"), ("b", "y"), ("c", "z")}
    assert [get_categories(data, item) for item in "xyz"] == [set(), {"G"}, set()]


def test_ids_that_resemble_nulls_numbers_or_padding_are_preserved():
    ids = ["NA", "null", "None", "nan", "[PAD]", '"open', "007", "7", "é"]
    path = write_atomic_file("d", "inter", ID_HEADER, [(name, name) for name in ids])
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    dataset = create_dataset(Config("BPR", "d"))
    assert get_all_pairs(dataset.prepared) == {(name, name) for name in ids}
    assert dataset.token2id("user_id", "[PAD]") > 0


def test_a_category_may_contain_a_space():
    assert get_categories(open_dataset("sample"), "i0") == {"Books", "Science Fiction"}


@pytest.mark.parametrize(
    ("field", "settings"), [("class", {}), ("genre", {}), ("Tags", {"CATEGORY_FIELD": "Tags"})]
)
def test_the_category_field_is_found_by_convention_or_setting(field, settings):
    write_atomic_file("d", "inter", ID_HEADER, [("a", "x")])
    write_atomic_file("d", "item", f"item_id:token {field}:token_seq", [("x", "Drama War")])
    assert get_categories(open_dataset("d", **settings), "x") == {"Drama", "War"}


@pytest.mark.parametrize("suffix", ["inter", "item", "net"])
def test_a_file_with_another_separator_is_rejected(suffix):
    write_atomic_file("d", "inter", ID_HEADER, [("a", "x")])
    write_atomic_file("d", suffix, "user_id:token,item_id:token,class:token", [("a,x,Drama",)])
    with pytest.raises(UserError, match=rf"d\.{suffix}, line 1.*field_separator"):
        open_dataset("d")


def test_a_recbole_gnn_dataset_and_config_train(caplog):
    write_atomic_file(
        "d", "inter", "who:token artist:token weight:float", [(*pair, 1) for pair in make_id_pairs()]
    )
    write_atomic_file("d", "net", "from:token to:token", [("u0", "u1")])
    Path("gnn.yaml").write_text(
        "USER_ID_FIELD: who\nITEM_ID_FIELD: artist\nNET_SOURCE_ID_FIELD: from\nNET_TARGET_ID_FIELD: to\n"
        "load_col: {inter: [who, artist], net: [from, to]}\n"
        "filter_net_by_inter: True\nundirected_net: True\nenable_sparse: True\ngnn_transform: ~\n"
    )
    assert create_dataset(Config("CoHet4Rec", "d", ["gnn.yaml"])).prepared.links.nnz == 2
    result = run_recbole("CoHet4Rec", "d", ["gnn.yaml"], {"epochs": 1})
    assert result["test_result"]["recall@20"] > 0
    assert sum("no categories" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("upstream", [False, True])
def test_a_net_with_only_a_header_means_no_links(upstream):
    write_atomic_file("d", "inter", ID_HEADER, make_id_pairs())
    write_atomic_file("d", "net", LINK_HEADER, [])
    settings = {
        "load_col": {"net": ["source_id", "target_id"]},
        "additional_feat_suffix": ["net"],
        "alias_of_user_id": ["source_id", "target_id"],
    }
    assert create_dataset(configure_model("BPR", "d", upstream, **settings)).user_num == 41


@pytest.mark.parametrize("upstream", [False, True])
def test_data_preparation_can_run_twice(upstream):
    config = configure_model("BPR", stock=upstream)
    dataset = create_dataset(config)
    first, second = (data_preparation(config, dataset) for _ in range(2))
    assert len(first[0].dataset) == len(second[0].dataset) > 0


def test_sampled_negatives_are_distinct_and_unseen():
    data = open_dataset("sample", protocol="sampled")
    seen = sum(data.splits.values()).toarray()
    for user in np.flatnonzero(np.diff(data.splits["test"].indptr)):
        negatives = data.negatives["test"][user]
        assert len(set(negatives) - {0}) == 100
        assert not seen[user, negatives].any()


def write_with_negatives(rows):
    write_split("d", [("a", "x"), ("b", "w")], [("b", "x")], [("a", "y")])
    write_atomic_file("d", "test.negatives", "user_id:token negatives:token_seq", rows)


def test_stored_negatives_take_precedence():
    write_with_negatives([])
    write_atomic_file(
        "d", "test.negatives", "items:token_seq note:token user_id:token", [("w new w", "", "a")]
    )
    data = open_dataset("d", protocol="sampled")
    assert [data.items[index] for index in data.negatives["test"][data.users.index("a")]] == ["w", "new", "w"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [([("a", "w|x")], "seq_separator"), ([("a", "w y")], "held-out item"), ([("b", "x")], "user 'a'")],
)
def test_invalid_stored_negatives_are_rejected(rows, message):
    write_with_negatives(rows)
    with pytest.raises(UserError, match=message):
        open_dataset("d", protocol="sampled")


@pytest.mark.parametrize(("model", "upstream"), [("BPR", False), ("BPR", True), ("FM", True)])
def test_recboles_caches_are_neither_read_nor_written(model, upstream):
    write_atomic_file(
        "d",
        "inter",
        f"{ID_HEADER} label:float",
        [(*pair, index % 2) for index, pair in enumerate(make_id_pairs())],
    )
    Path("saved").mkdir()
    for name in ("d-Dataset.pth", "d-GraphDataset.pth", f"d-for-{model}-dataloader.pth"):
        Path("saved", name).write_text("stale")
    assert run_model(
        model, "d", upstream, save_dataset=True, save_dataloaders=True, load_col=None
    ).test_result
    assert {path.read_text() for path in Path("saved").glob("*.pth")} == {"stale"}


@pytest.mark.parametrize("upstream", [False, True])
def test_ml_100k_honours_data_path(upstream):
    write_atomic_file("ml-100k", "inter", ID_HEADER, make_id_pairs(), root="mine")
    assert create_dataset(configure_model("BPR", "ml-100k", upstream, data_path="mine")).user_num == 41


@pytest.mark.parametrize("model", ["BPR", "FM"])
def test_a_dataset_that_recbole_knows_is_not_downloaded(model, monkeypatch):
    monkeypatch.setattr(Dataset, "_get_download_url", lambda *args, **options: pytest.fail("a download"))
    with pytest.raises(UserError, match="Unknown dataset 'ml-1m'"):
        create_dataset(Config(model, "ml-1m"))


def test_upstream_mode_reads_sequences_and_fills_empty_cells():
    write_atomic_file("d", "inter", ID_HEADER, [("a", "x"), ("a", "y"), ("a", "z")])
    header = "item_id:token class:token_seq brand:token price:float sizes:float_seq"
    write_atomic_file(
        "d", "item", header, [("x", "A B", "", 1, "1 2"), ("y", "", "b", "", ""), ("z", "B", "b", 3, "5")]
    )
    dataset = create_dataset(configure_model("BPR", "d", True, load_col=None, normalize_all=True))
    items = dataset.item_feat.iloc[1:]
    assert [list(dataset.id2token("class", cell)) for cell in items["class"]] == [["A", "B"], [], ["B"]]
    assert items["brand"].tolist() == [0, 1, 1]
    assert items["price"].tolist() == [0, 0.5, 1]
    assert [cell.tolist() for cell in items["sizes"]] == [[0, 0.25], [], [1]]


def test_upstream_mode_reads_stored_sessions():
    for split_name in SPLIT_NAMES:
        write_atomic_file(
            "d",
            f"{split_name}.inter",
            f"{ID_HEADER} item_id_list:token_seq",
            [("a", "z", "x y"), ("b", "y", "x")],
        )
    settings = {
        "benchmark_filename": list(SPLIT_NAMES),
        "load_col": None,
        "alias_of_item_id": ["item_id_list"],
    }
    dataset = create_dataset(configure_model("GRU4Rec", "d", train_neg_sample_args=None, **settings))
    assert dataset.inter_feat["item_length"].tolist() == [2, 1] * 3


@pytest.mark.parametrize("split_name", ["valid", "test"])
def test_the_validation_or_test_split_may_be_empty(split_name):
    result = run_model("BPR", eval_args={"split": {"LS": f"{split_name}_only"}})
    assert (result.best_valid_result is None, result.test_result is None) == (
        split_name == "test",
        split_name == "valid",
    )


def test_a_relation_that_both_side_files_have_needs_its_side():
    write_atomic_file("d", "inter", ID_HEADER, make_id_pairs())
    write_atomic_file(
        "d", "item", "item_id:token city:token genre:token categories:token", [("i0", "Oslo", "pop", "x")]
    )
    write_atomic_file("d", "user", "user_id:token city:token", [("u0", "Rome")])
    with pytest.raises(UserError, match=r"item\.city or user\.city"):
        open_dataset("d", extra_relations=["city"])
    data = open_dataset("d", CATEGORY_FIELD="genre", extra_relations=["user.city", "item.city", "categories"])
    assert {name: (relation.side, relation.labels) for name, relation in data.relations.items()} == {
        "categories": ("item", ["pop"]),
        "user.city": ("user", ["Rome"]),
        "item.city": ("item", ["Oslo"]),
        "item.categories": ("item", ["x"]),
    }


def test_an_empty_validation_split_gets_a_note():
    write_split("d", make_id_pairs()[::2], [], make_id_pairs()[1::2])
    (note,) = open_dataset("d").notes
    assert "no validation rows" in note
    assert not any("validation" in note for note in open_dataset("sample").notes)
