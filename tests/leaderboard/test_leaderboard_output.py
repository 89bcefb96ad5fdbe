import csv
import errno
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from recbole_h2o.leaderboard import output, tables
from recbole_h2o.leaderboard.conclusion import build_conclusion
from recbole_h2o.leaderboard.entries import Entry
from recbole_h2o.leaderboard.report import Leaderboard, ReportArtifacts
from recbole_h2o.reporting.spreadsheet import render_csv
from recbole_h2o.reporting.text import escape_unprintable

MARKUP = "<img src=x onerror=1>"
SYMBOLS = r"_$a^$ |*b*| [c](d) &%#{~\x"
FORMULA = "=1+1 模型\x1b[2J\n\u202eé"


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append((self.lasttag, data.strip()))


@pytest.fixture(scope="module")
def output_directory(run_comparison, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("special_characters")
    entries = [Entry(MARKUP, "EASE", is_baseline=False), Entry(SYMBOLS, "BPR"), Entry(FORMULA, "Pop")]
    run_comparison(output_directory, entries, seeds=3)
    return output_directory


@pytest.fixture
def leaderboard(output_directory):
    return Leaderboard.model_validate_json((output_directory / "leaderboard.json").read_bytes())


def test_the_page_is_self_contained_and_names_stay_text(output_directory):
    page = ParsedPage((output_directory / "leaderboard.html").read_text(encoding="utf-8"))
    tags = [tag for tag, _ in page.tags]
    assert (tags.count("img"), tags.count("script"), tags.count("svg")) == (0, 1, 11)
    links = [
        value
        for _, attributes in page.tags
        for key, value in attributes.items()
        if key.endswith(("href", "src"))
    ]
    ids = [attributes["id"] for _, attributes in page.tags if "id" in attributes]
    assert len(ids) == len(set(ids))
    assert links
    assert set(links) <= {f"#{name}" for name in ids}
    for name in (MARKUP, SYMBOLS, escape_unprintable(FORMULA)):
        assert ("td", name) in page.texts
        assert ("text", name) in page.texts  # in a chart


def test_names_stay_text_in_markdown(output_directory):
    page = ParsedPage(
        MarkdownIt().enable("table").render((output_directory / "leaderboard.md").read_text(encoding="utf-8"))
    )
    assert {tag for tag, _ in page.tags} == {"h2", "p", "strong", "table", "thead", "tbody", "tr", "th", "td"}
    assert {("td", MARKUP), ("td", SYMBOLS), ("td", escape_unprintable(FORMULA))} <= set(page.texts)


def test_the_csv_has_the_metric_values_and_no_formula(output_directory, leaderboard):
    with (output_directory / "leaderboard.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["label"] for row in rows] == [MARKUP, f"'{escape_unprintable(FORMULA)}", SYMBOLS]
    for csv_row, row in zip(rows, leaderboard.boards[0].rows, strict=True):
        assert float(csv_row["test_ndcg@10"]) == row.test["ndcg@10"].mean
        assert float(csv_row["valid_ndcg@10"]) == row.valid["ndcg@10"].mean
    assert render_csv([{"@a": -1.5, "b": " -1+1"}]) == '"\'@a","b"\n-1.5,"\' -1+1"\n'


def test_latex_has_the_best_in_bold_with_its_mark(output_directory, leaderboard):
    text = (output_directory / "leaderboard.tex").read_text(encoding="utf-8")
    best = leaderboard.boards[0].rows[0].test["ndcg@10"].mean
    assert re.search(rf"\\textbf{{{best:.4f}}}\S*\\textsuperscript{{{{\*}}}}", text)
    assert r"\_\$a\textasciicircum{}\$" in text
    assert max(map(len, re.findall(r"\\caption{(.*)}", text))) < 60


@pytest.fixture
def long_latex_report(leaderboard):
    """Six datasets, whose names have no ASCII letter, in more tables than LaTeX can defer."""
    leaderboard.boards = [leaderboard.boards[0].model_copy(update={"dataset": name}) for name in "àéîöüñ"]
    return output._render_latex_report(leaderboard, ReportArtifacts())


def test_each_latex_table_has_a_unique_label(long_latex_report):
    labels = re.findall(r"\\label{(tab:[\w-]+)}", long_latex_report)
    assert len(set(labels)) == long_latex_report.count(r"\begin{table*}") > 52


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex")
def test_the_latex_compiles(long_latex_report, tmp_path):
    (tmp_path / "leaderboard.tex").write_text(long_latex_report, encoding="utf-8")
    paper = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    paper += r"\begin{document}\input{leaderboard}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, input=b""
    )
    assert process.returncode == 0, process.stdout[-1000:]
    assert b"Overfull" not in process.stdout and b"Float too large" not in process.stdout


def test_the_conclusion_and_marks_follow_the_corrected_p_value(leaderboard):
    (board,) = leaderboard.boards
    assert board.reference == MARKUP
    assert build_conclusion(board).headline == f"{MARKUP} is best, and the difference is real."
    assert tables.build_accuracy_table(board).rows[0][1].mark == "*"
    board.get_comparison(FORMULA, MARKUP, "ndcg@10").p_corrected = 0.06
    assert (
        build_conclusion(board).headline
        == f"{MARKUP} leads, but its difference from {FORMULA} is within noise."
    )
    assert tables.build_accuracy_table(board).rows[0][1].mark == ""


def test_reports_are_written_when_no_entry_finished(run_comparison, tmp_path):
    run_comparison(tmp_path, [Entry("diverged", "BPR", settings={"learning_rate": 1e30})], seeds=1)
    assert "No model finished." in (tmp_path / "leaderboard.html").read_text(encoding="utf-8")


def test_a_full_disk_leaves_all_previous_reports_unchanged(
    output_directory, leaderboard, monkeypatch, skip_html
):
    before = {path: path.read_bytes() for path in output_directory.glob("*leaderboard*")}
    atomic_write = output.atomic_write

    def fail_on_last_file(path):
        if path.suffix == ".html":
            raise OSError(errno.ENOSPC, "No space left on device")
        return atomic_write(path)

    monkeypatch.setattr(output, "atomic_write", fail_on_last_file)
    with pytest.raises(OSError, match="No space"):
        output.write_reports(leaderboard.model_copy(update={"command": "another"}), output_directory)
    assert {path: path.read_bytes() for path in output_directory.glob("*leaderboard*")} == before


def test_an_untested_page_claims_no_difference(run_comparison, tmp_path):
    run_comparison(tmp_path, ["Pop", "ItemKNN"], test=False)
    text = (tmp_path / "leaderboard.html").read_text(encoding="utf-8")
    assert "ItemKNN leads on validation. The lead is untested." in text
    assert "Test NDCG" not in text
