"""The page, in a real browser."""

import dataclasses
import gzip
import io
import math

import pytest
from PIL import Image

import headrace as hr
from headrace.engine.causes.verdict import Verdict
from headrace.engine.pages.html import save_html
from headrace.engine.pages.model import Lane, Page, Series, TimeSpan
from headrace.engine.pages.perfetto import render_trace
from tests.engine.pages.browser import CHROMIUM, browser
from tests.engine.pages.made import HOSTILE, named, ordinary

MAIN, HALF = "canvas[aria-label=main]", "canvas[aria-label=half]"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("there is no chromium on the PATH")
    with browser(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture
def show(tab, tmp_path):
    def show(page, **size):
        save_html(page, tmp_path / "page.html")
        tab.open((tmp_path / "page.html").as_uri(), **size)
        return tab

    yield show
    assert tab.problems() == []


def tip(tab, selector, across=0.5):
    tab.mouse("Moved", selector, across)
    return tab.texts("#tip")[0]


def test_the_page_leads_with_the_verdict_and_asks_for_nothing_else(show):
    tab = show(ordinary())
    headings = ["serial in load.py:12 parse", "Other findings", "Phases", "Timeline", "Flame graph", "Files", "Notes"]
    assert tab.texts("h2") == headings
    assert tab.texts(".gain b") == ["3.6\N{MULTIPLICATION SIGN}"]
    assert tab.texts(".label") == ["20% of the time", "0.00 s to 2.00 s", "2.00 s to 10 s"]


def test_a_prediction_of_no_gain_is_left_out(show):
    tab = show(Page("job", 1, Verdict("compute", "f", "All CPUs were busy.", "Make f cheaper.", 1.01)))
    assert tab.texts(".gain") == []


def test_lanes_show_each_state_in_its_place_and_share(show):
    tab = show(ordinary())
    picture = Image.open(io.BytesIO(tab.screenshot())).convert("RGB")

    def state(selector, across, down):
        box = tab.evaluate(f"document.querySelector('{selector}').getBoundingClientRect().toJSON()")
        pixel = picture.getpixel((box["x"] + across * box["width"], box["y"] + down * box["height"]))
        colours = tab.evaluate("[...byId('legend').children].map(key => key.style.getPropertyValue('--key'))")
        return tab.texts("#legend .key")[colours.index(f"#{bytes(pixel).hex()}")]

    assert [state(MAIN, across, 0.5) for across in (0.01, 0.19, 0.21, 0.99)] == ["storage", "storage", "busy", "busy"]
    assert [state(HALF, 0.5, down) for down in (0.1, 0.4, 0.6, 0.9)] == ["starved", "starved", "busy", "busy"]


def test_pointing_gives_figures_and_dragging_zooms(show):
    tab = show(ordinary())
    assert tip(tab, "canvas[aria-label=Memory]", 0.9).endswith("resident: 2.5 GB")
    assert tip(tab, MAIN) == "main\n2.00 s to 10.00 s: busy\nparse"
    tab.mouse("Pressed", MAIN, 0.15)
    tab.mouse("Released", MAIN, 0.05)
    assert tip(tab, MAIN, 0.9).endswith("storage\nimport torch")
    tab.click("#whole-run")
    assert tip(tab, MAIN, 0.9).endswith("busy\nparse")


def test_flame_graph_widths_are_time_and_a_search_counts_recursion_once(show):
    tab = show(ordinary())

    def widths():
        return tab.evaluate("[...byId('flames').children].map(box => box.textContent + ' ' + box.style.width).sort()")

    assert widths() == ["all 100%", "imports 20%", "main 100%", "parse 50%", "parse 80%", "split 50%"]
    tab.click("#flames [style*='width: 80%']")
    assert widths() == ["all 100%", "main 100%", "parse 100%", "parse 62.5%", "split 62.5%"]
    tab.click("#search")
    tab.call("Input.insertText", text="PARS")
    assert tab.texts("#found") == ["8 s, 80% of all"]


@pytest.mark.parametrize("name", HOSTILE, ids=range(len(HOSTILE)))
def test_names_stay_text_and_never_widen_the_page(show, name):
    tab = show(named(name), width=400, height=700)
    for selector in ("title", "h1", "dd", "code", ".advice", "th", "td", ".group", "#legend .key", "#flames div"):
        assert tab.texts(selector)[-1] == name, selector
    found = tab.evaluate("[window.hacked, document.scripts.length, document.images.length, document.body.scrollWidth]")
    assert found[:3] == [None, 2, 0]
    assert found[3] <= 400


def test_characters_that_would_hide_or_reorder_text_are_spelled_out(show):
    tab = show(named("a\0\x1b[2J\udcff\u202eb"))
    assert tab.texts("h1") == tab.texts(".group") == [r"a\x00\x1b[2J\udcff\u202eb"]


def test_a_page_with_nothing_or_with_nonsense_still_opens(show):
    empty = Page("nothing", 0, Verdict("unknown", None, "Nothing ran.", ""))
    assert show(empty).texts("h2") == ["unknown"]
    series = [Series("CPU", "busy", "cpus", [(0, math.nan), (0, 0), (1, math.inf)], math.inf)]
    lanes = [Lane("", "", [TimeSpan(0, 0, ""), TimeSpan(3, 2, "busy", mix={"busy": math.nan})])]
    odd = dataclasses.replace(empty, series=series, lanes=lanes, stacks={(): 1, ("f",) * 5000: 1})
    assert show(odd).texts("h2") == ["unknown", "Timeline", "Flame graph"]


def test_the_page_carries_its_trace(show, tmp_path):
    tab = show(ordinary())
    tab.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path), eventsEnabled=True)
    tab.click("#trace")
    tab.wait_for("Browser.downloadProgress", state="completed")
    assert gzip.decompress((tmp_path / "headrace-trace.json.gz").read_bytes()).decode() == render_trace(ordinary())


@pytest.mark.parametrize("name", ["missing/page.html", "", "a\0b"])
def test_a_path_that_cannot_be_written_is_named_and_nothing_is_left(tmp_path, name):
    with pytest.raises(hr.OutputError, match="cannot be written to"):
        save_html(ordinary(), tmp_path / name)
    assert list(tmp_path.iterdir()) == []
