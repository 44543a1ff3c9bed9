"""The report in real Chromium."""

import csv
import io
import json
import shutil
from xml.etree import ElementTree

import pytest
from pages import download, opened, visit

import ablate
from ablate import lab
from ablate.api import report
from ablate.reports.exports import NumberText, ReportTable
from support import TWO_ARMS, made_up, stored_sweep, write

HOSTILE = '_<script>document.title="x"</script> $\\frac{$ {{ 7 * 7 }} 学'
SCORES = [0.5, 0.52, 0.54], [0.7, 0.73, 0.76]


@pytest.mark.parametrize("width", [1100, 380])
def test_the_page_gives_the_answer_the_figures_and_the_differences(browser, tmp_path, width):
    text = "question: Does it help?\nseeds: 3\nmargin: 0.05\nacross: {kind: [base, aligned]}\n" + TWO_ARMS
    page = opened(browser, tmp_path, text, dict(zip(("plain", "centred"), SCORES, strict=True)), width)
    assert page.inner_text("h1") == "Does it help?"
    assert page.locator(".verdict").all_inner_texts() == ["helps", "helps"]
    assert "+0.210 (95% interval +0.149 to +0.271)" in page.inner_text("#answers")
    assert (page.locator("#effects img").count(), page.locator("#curves img:visible").count()) == (1, 2)
    assert page.locator(".grid .helps").count() == 2
    assert "Each effect stays the same" not in page.inner_text("#answers")  # Three seeds cannot show that.
    assert "tricks.group_mean: none -> group_mean" in page.inner_text("[data-name=differences]")
    page.click("#runs summary")
    assert page.inner_text("#runs").count("finished") == 12


@pytest.mark.parametrize("width", [1100, 380])
def test_the_page_of_claims_gives_verdicts_effects_and_a_guide(browser, tmp_path, width):
    claim = {"title": HOSTILE, "finding": HOSTILE, "expect": [{"arm": "centred", "direction": "higher"}]}
    text = f"seeds: 3\nmargin: 0.05\nacross: {{kind: all}}\nclaims: [{json.dumps(claim)}]\n" + TWO_ARMS
    page = opened(browser, tmp_path, text, dict(zip(("plain", "centred"), SCORES, strict=True)), width)
    assert f"{HOSTILE}: supported." in page.inner_text("#answers")
    page = visit(browser, tmp_path / "claims.html", width)
    assert (page.inner_text(".claim h2"), page.inner_text(".supported")) == (HOSTILE, "supported")
    assert page.inner_text(".claim table").count("+0.149 to +0.271") == 3
    assert any("<script>" in text for text in ElementTree.fromstring(download(page, "#effects figure a")).itertext())
    assert page.locator("[data-name=guide] th").all_inner_texts() == ["Advice", "Change", "Where", "Sweep"]
    advice = ["Use it", "centred vs plain", "kind=base\nkind=aligned", "sweep"]
    assert page.locator("[data-name=guide] td").all_inner_texts() == advice
    page.click(".claim .quiet a")
    assert page.inner_text("h1") == "sweep"


def test_only_a_report_on_the_labs_models_says_so_and_only_the_puzzles_points_to_routes(tmp_path):
    own_model = shutil.copytree(lab.WEIGHTS / "qwen3-small-base", tmp_path / "model")
    said = []
    for setting in ("profile: lab", "profile: routes", f"base: {{model.path: {own_model}, train.lr: 1e-6}}"):
        report(stored_sweep(tmp_path, f"{setting}\n{TWO_ARMS}", {"plain": SCORES[0], "centred": SCORES[1]}), tmp_path)
        page = (tmp_path / "sweep" / "report.html").read_text()
        said.append(("tiny models" in page, "<code>--profile routes" in page))
    assert said == [(True, True), (True, False), (False, False)]


def test_users_text_stays_text(browser, tmp_path):
    text = f"question: {json.dumps(HOSTILE)}\nseeds: 3\narms: {{plain: , {json.dumps(HOSTILE)}: {{train.lr: 1}}}}"
    page = opened(browser, tmp_path, text, dict(zip(("plain", HOSTILE), SCORES, strict=True)))
    assert (page.inner_text("h1"), page.locator("script").count()) == (HOSTILE, 1)
    assert any(
        text.startswith("_<script>") for text in ElementTree.fromstring(download(page, "#effects figure a")).itertext()
    )
    assert next(csv.DictReader(io.StringIO(download(page, "#effects a:text('CSV')"))))["Arm"] == HOSTILE


def test_the_controls_work(browser, tmp_path):
    def metrics(variant, seed, step):
        accuracy = step / 10 + seed / 100 + 0.2 * (variant.arm == "centred")
        return {"eval/accuracy": accuracy, "tokens/total": 500 * step, "time/step": 1}

    manifest = made_up(tmp_path, "seeds: 3\n" + TWO_ARMS, metrics).manifest
    report(manifest, tmp_path)
    page = visit(browser, tmp_path / "sweep" / "report.html")
    for label, words in (
        ("By tokens", "Generated tokens"),
        ("By time", "Seconds of training"),
        ("Each seed", "Held-out accuracy, each seed"),
        ("By steps", "Steps"),
    ):
        page.click(f"label:text('{label}')")
        assert page.locator("#curves img:visible").count() == 1
        assert {words, "centred"} <= set(ElementTree.fromstring(download(page, "#curves a:visible")).itertext())
    assert "| centred | helps | +0.200 | +0.177 | +0.223 |" in download(page, "#effects a:text('Markdown')")
    assert "centred & helps & +0.200 & +0.177 & +0.223 &" in download(page, "#effects a:text('LaTeX')")
    assert page.problems == []


def test_several_sweeps_get_an_index_that_leads_to_each(browser, tmp_path):
    for name in ("one", "two words"):
        report(
            stored_sweep(tmp_path, f"name: {name}\nseeds: 3\n{TWO_ARMS}", {"plain": SCORES[0], "centred": SCORES[1]}),
            tmp_path,
        )
        assert (tmp_path / "index.html").exists() == (name != "one")
    page = visit(browser, tmp_path / "index.html")
    assert page.locator(".verdict").all_inner_texts() == ["helps", "helps"]
    page.click("a:text('two words')")
    assert page.inner_text("h1") == "two words"


def test_responses_stand_side_by_side_and_stay_text(browser, tmp_path):
    rows = [
        {
            "question": HOSTILE,
            "answer": "<b>",
            "response": HOSTILE + "\ud800",
            "score": 0,
            "fault": HOSTILE,
            "truncated": True,
        }
    ]
    page = opened(browser, tmp_path, "seeds: 2\n" + TWO_ARMS, {"plain": [0.5], "centred": SCORES[1]}, responses=rows)
    assert page.locator(".response").all_inner_texts() == [HOSTILE + "?"] * 2
    assert "pending" in page.inner_text("#unfinished")


def test_a_response_that_was_stored_without_a_fault_shows_its_score(browser, tmp_path):
    rows = [{"question": "1 + 1", "answer": "2", "response": "2", "score": 1, "grade": "right", "truncated": False}]
    page = opened(browser, tmp_path, "seeds: 2\n" + TWO_ARMS, {"plain": [0.5], "centred": SCORES[1]}, responses=rows)
    assert "plain · score 1" in page.inner_text("body")


@pytest.mark.parametrize(
    ("cell", "as_csv", "as_markdown", "as_latex"),
    [
        ("=1+1", "'=1+1", "=1+1", "=1+1"),
        ("a;=1", "a;'=1", "a;=1", "a;=1"),
        (" @x", "' @x", " @x", " @x"),
        (NumberText("-0.5"), "-0.5", "-0.5", "$-$0.5"),
        ("a|b\n<i>", '"a|b\n<i>"', r"a\|b; \<i\>", r"a\textbar{}b; \textless{}i\textgreater{}"),
        (r"\input{x}_%", r"\input{x}_%", r"\\input\{x\}\_%", r"\textbackslash{}input\{x\}\_\%"),
    ],
)
def test_a_tables_text_stays_text(cell, as_csv, as_markdown, as_latex):
    table = ReportTable("t", ["h"], [[cell]])
    assert table.csv() == f"\ufeffh\r\n{as_csv}\r\n"
    assert (table.markdown().splitlines()[2], table.latex().splitlines()[4]) == (
        f"| {as_markdown} |",
        as_latex + r" \\",
    )


@pytest.mark.parametrize(
    ("text", "scores", "words"),
    [
        (TWO_ARMS, {"plain": [], "centred": []}, "provisional"),
        (TWO_ARMS, {"plain": [0.5], "centred": [0.6]}, "fewer than two seeds"),
        (TWO_ARMS, {"plain": [0] * 5, "centred": [0] * 5}, "the scores do not vary"),
        ("arms: {plain: }", {"plain": [0.5] * 5}, "nothing to compare"),
    ],
)
def test_a_sweep_that_cannot_be_judged_says_why(browser, tmp_path, text, scores, words):
    assert words in opened(browser, tmp_path, text, scores).inner_text("#answers")


def test_diagnostics_are_pooled_and_the_models_tokens_stay_text(browser, tmp_path):
    overruns = {"rewarded": {"count": 1, "repeating": 0}, "unrewarded": {"count": 4, "repeating": 3}}
    clipped = {"upper": [[7, "<script>", 2], [8, " but\n", 1]], "lower": [[9, "\ufffd", 1]]}
    step = {"step": 1, "clipped": clipped, "probabilities": [1, *[0] * 8, 3], "truncated": overruns}
    page = opened(browser, tmp_path, "seeds: 3\n" + TWO_ARMS, {"plain": SCORES[0], "centred": []}, diagnostics=step)
    page.click("#clipped summary")
    cells = page.locator("#clipped td").all_inner_texts()
    assert cells == ["plain", "'<script>' x6, ' but\\n' x3", "id 9 x3", "0 of 3", "9 of 12"]
    (pooled,) = json.loads((tmp_path / "sweep" / "report.json").read_text())["diagnostics"]
    assert (pooled["probabilities"], page.locator("img[alt='Distribution of token probabilities']").count()) == (
        [0.25, *[0] * 8, 0.75],
        1,
    )


def test_the_same_records_give_the_same_bytes(tmp_path):
    manifest, pages = stored_sweep(tmp_path, TWO_ARMS, {"plain": SCORES[0], "centred": SCORES[1]}), set()
    for _ in range(2):
        report(manifest, tmp_path)
        pages.add((tmp_path / "sweep" / "report.html").read_bytes())
    assert len(pages) == 1


def test_a_result_in_a_notebook_shows_its_verdicts_and_keeps_text_as_text(browser, tmp_path):
    name = json.dumps(HOSTILE, ensure_ascii=False)
    text = f"question: {name}\nseeds: 3\narms: {{plain: {{}}, {name}: {{tricks: [group_mean]}}}}\n"
    stored_sweep(tmp_path, text, dict(zip(("plain", HOSTILE), SCORES, strict=True)))
    result = ablate.load("sweep", tmp_path)
    cell = write(tmp_path / "cell.html", f'<meta charset="utf-8"><link rel="icon" href="data:,">{result._repr_html_()}')
    page = visit(browser, cell)
    assert (page.title(), page.locator("script").count()) == ("", 0)
    assert page.locator("td").all_inner_texts()[:3] == [HOSTILE, "3 vs 3", "+0.210"]
    assert page.inner_text("body").split() == repr(result).split()
