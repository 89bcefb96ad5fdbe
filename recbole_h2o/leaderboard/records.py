"""One dataset's results, as the renderers read them. Field names are the keys of leaderboard.json."""

from typing import Any, Literal

from pydantic import BaseModel

from recbole_h2o.evaluation.significance import SIGNIFICANCE_LEVEL
from recbole_h2o.storage.results import Window

Status = Literal["finished", "skipped", "failed"]
Task = Literal["top-N", "next item", "next order"]


class Setting(BaseModel):
    key: str
    value: Any
    origin: str


class MeanStd(BaseModel):
    mean: float
    std: float | None  # the sample standard deviation over seeds; None for one run
    values: list[float]  # by seed


class Comparison(BaseModel):
    """The significance test of entry `label` minus entry `against`, on the test split."""

    label: str
    against: str
    metric: str
    difference: float
    interval: tuple[float, float] | None  # 95%, not corrected; None with fewer than two users
    p_value: float
    p_corrected: float

    @property
    def is_significant(self) -> bool:
        return self.p_corrected < SIGNIFICANCE_LEVEL

    @property
    def finding(self) -> str:
        return ("better" if self.difference > 0 else "worse") if self.is_significant else "within noise"

    def swap_entries(self) -> "Comparison":
        """Return the same test as `against` minus `label`."""
        interval = self.interval and (-self.interval[1], -self.interval[0])
        swapped = {"label": self.against, "against": self.label, "difference": -self.difference}
        return self.model_copy(update=swapped | {"interval": interval})


class Cost(BaseModel):
    """Means over seeds, except `peak_memory_mb`, which is the maximum."""

    train_seconds: float
    evaluation_seconds: float  # one pass over the validation split
    peak_memory_mb: float  # above the process's usage at the start of the run
    parameters: int | None  # None for a model with no gradient-trained weights
    best_epoch: float
    epochs: float
    # Both are None before format 3.
    epoch_seconds: float | None = None  # of training; None for a model with no gradient-trained weights
    test_seconds: float | None = None  # None if the test split was not evaluated


class RunSummary(BaseModel):
    seed: int
    run_dir: str
    device: str
    code_fingerprint: str
    best_epoch: int
    epochs: int
    was_cut_short: bool  # the run reached the `epochs` limit before early stopping
    curve: list[tuple[float, float]]  # (training seconds, validation value of `valid_metric`)
    # These are empty before format 3, and for a model with no gradient-trained weights.
    curve_epochs: list[int] = []  # the epoch of each point of `curve`
    losses: list[float] = []  # by epoch
    loss_terms: list[list[float]] = []  # by epoch, the terms of a tuple loss; empty for a scalar loss


class EntryResult(BaseModel):
    """One entry's results over all seeds: a row of the leaderboard."""

    label: str
    model: str
    is_baseline: bool
    is_deterministic: bool
    status: Status
    reason: str = ""
    traceback: str = ""
    valid: dict[str, MeanStd] = {}
    test: dict[str, MeanStd] = {}
    coverage: MeanStd | None = None
    popularity: MeanStd | None = None
    cost: Cost | None = None
    runs: list[RunSummary] = []
    settings: list[Setting] = []
    trials: int | None = 0  # tuning trials of this command and of the config files; None if unknown
    files_without_trial_count: list[str] = []
    why_untuned: str = ""  # set only under --tune
    fallback_user_counts: dict[str, int] = {}  # by split: users whose scores were replaced by popularity
    undated_side_information: list[str] = []  # under a split by time
    unused_inputs: list[str] = []  # those of the dataset that the model did not read, such as links

    def format_trials(self) -> str:
        if self.trials is None:
            return "unknown"
        return f"{self.trials}{' + unknown' * bool(self.files_without_trial_count)}"


class SliceResult(BaseModel):
    group: str
    name: str
    users: int
    test_rows: int  # the number of test interactions
    results: dict[str, dict[str, MeanStd]]  # label -> metric -> value; empty for an empty slice


class DatasetLeaderboard(BaseModel):
    """The results of the comparable entries on one dataset."""

    dataset: str
    protocol: str
    stock: bool
    is_tested: bool
    metric: str  # the primary metric, `valid_metric`
    metric_names: dict[str, str]  # ndcg@10 -> NDCG@10
    sizes: dict[str, int]
    data_fingerprint: str | None
    notes: list[str]
    rules: list[Setting]  # the settings that all entries share
    rows: list[EntryResult]  # best on validation first, unfinished last; with a control, in input order
    reference: str | None  # the best of `baselines` on validation, or the best entry if there are none
    baselines: list[str] = []  # the finished entries that the user named as baselines, or the control
    control: str | None = None  # a study's control: the reference if it finished, or else there is none
    comparisons: list[Comparison]
    slices: list[SliceResult]
    is_retrained: bool = False  # the tested models were also trained on the validation split
    data_dir: str | None = None
    unapplied: list[str] = []  # notes on requested settings that had no effect
    windows: list[Window] = []  # of a split by time
    cautions: list[str] = []  # the conclusion's caveats, for programs that read the file
    memory_includes_libraries: bool = False  # in format 1, Cost.peak_memory_mb was the process's total
    task: Task = "top-N"
    exclude_seen: bool = True  # if false, repeats are candidates and targets

    @property
    def is_tuned(self) -> bool:
        return any(row.trials != 0 or row.why_untuned for row in self.rows)

    @property
    def finished_rows(self) -> list[EntryResult]:
        return [row for row in self.rows if row.status == "finished"]

    @property
    def trained_rows(self) -> list[EntryResult]:
        """The finished rows that have losses by epoch."""
        return [row for row in self.finished_rows if row.runs[0].losses]

    @property
    def title(self) -> str:
        return f"{self.dataset} (stock RecBole)" if self.stock else self.dataset

    @property
    def task_name(self) -> str:
        if not self.exclude_seen:
            return f"{self.task} with repeats"
        return f"{self.task} of unseen items" if self.task == "top-N" else f"{self.task} among unseen items"

    @property
    def metric_name(self) -> str:
        return self.metric_names[self.metric]

    @property
    def cutoff(self) -> int:
        return int(self.metric.partition("@")[2])

    @property
    def reported_split(self) -> str:
        return "test" if self.is_tested else "validation"

    @property
    def slices_by_group(self) -> dict[str, list[SliceResult]]:
        groups = dict.fromkeys(result.group for result in self.slices)
        return {group: [result for result in self.slices if result.group == group] for group in groups}

    def get_row(self, label: str) -> EntryResult:
        return next(row for row in self.rows if row.label == label)

    def get_scores(self, row: EntryResult) -> dict[str, MeanStd]:
        """Return the metrics of `row` on `reported_split`."""
        return row.test if self.is_tested else row.valid

    def get_comparison(self, label: str, against: str | None, metric: str) -> Comparison | None:
        """Return the test of `label` minus `against` on `metric`, in whichever direction it is stored."""
        for comparison in self.comparisons:
            if comparison.metric == metric and {comparison.label, comparison.against} == {label, against}:
                return comparison if comparison.label == label else comparison.swap_entries()
        return None

    def get_references(self, label: str) -> list[str]:
        """Return the entries that `label` must beat for a star, best on validation first."""
        if self.baselines or self.control:
            return [] if label in self.baselines else self.baselines
        return [row.label for row in self.finished_rows if row.label != label]

    def get_mark(self, label: str, metric: str) -> str:
        """Return `*` if `label` beats all its references on `metric`, or `†` if `reference` beats it."""
        tests = [self.get_comparison(label, other, metric) for other in self.get_references(label)]
        if tests and all(test and test.finding == "better" for test in tests):
            return "*"
        test = self.get_comparison(label, self.reference, metric)
        return "†" if test and test.finding == "worse" else ""
