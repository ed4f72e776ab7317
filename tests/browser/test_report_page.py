"""The page of `eval --report`, as Chromium shows it. `make test-browser` installs Playwright."""

import shutil

import pytest
import tiny
from reports import HOSTILE, SHOWN, always_right, page_of

playwright = pytest.importorskip("playwright.sync_api")


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "Install Chromium, and put it on the PATH."
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Open a page from a file. It must ask for nothing else, and raise no dialog or error."""
    tab = browser.new_page(offline=True)
    file = tmp_path / "shown.html"
    events = []
    for event in ("console", "pageerror", "dialog"):
        tab.on(event, lambda what: events.append(what))
    tab.on("request", lambda request: request.url == file.as_uri() or events.append(request))

    def opened(page):
        file.write_text(page, encoding="utf-8")
        tab.goto(file.as_uri())
        return tab

    yield opened
    tab.close()
    assert events == []


def rows(tab, table):
    return [row.split() for row in tab.locator(f"#{table} tr").all_inner_texts()[1:]]


def test_the_command_writes_a_page_with_its_figures_a_plot_and_coloured_drafts(llama, cli, show, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.CHATS[:1])
    cli("eval", data=data, max_new_tokens=9, report=tmp_path / "report.html", **always_right(llama, tmp_path))
    tab = show((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "1.80 tokens a pass" in tab.inner_text("#summary")
    assert rows(tab, "kinds") == [["reasoning", "0", "-"], ["calls", "0", "-"], ["content", "9", "44%"]]
    assert [row[2] for row in rows(tab, "slots")] == ["100%"] * 3
    assert tab.inner_text(".answer") == "<" * 9
    assert tab.locator(".answer mark").all_inner_texts() == ["<<<", "<"]
    colour = "element => getComputedStyle(element).backgroundColor"
    assert tab.locator(".answer mark").first.evaluate(colour) == "rgb(195, 236, 208)"
    assert tab.locator("img").evaluate("plot => plot.naturalWidth > 0 && plot.clientHeight > 200")


def test_prompts_answers_and_names_stay_text(show):
    elements = show(page_of(["a", "b"])).locator("*").count()
    tab = show(page_of([HOSTILE, HOSTILE], prompt=HOSTILE, name=HOSTILE))
    assert (tab.inner_text(".prompt"), tab.inner_text(".answer")) == (SHOWN, 2 * SHOWN)
    assert tab.locator("*").count() == elements and tab.title().startswith("Drafts of </dd></title><script>")


def test_an_override_of_direction_reverses_nothing(show):
    tab = show(page_of(["\u202e", " ", "first", " ", "second"]))
    places = [mark.bounding_box()["x"] for mark in tab.locator(".answer mark").all()]
    assert len(places) == 3 and places == sorted(places)


def test_many_long_answers_fit_a_narrow_window_and_the_page_says_what_it_left_out(show):
    tab = show(page_of(["x" * 300, "y" * 300], prompt="z" * 9000, name="n" * 300, answers=5000))
    tab.set_viewport_size({"width": 360, "height": 640})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    assert tab.locator("article").count() == 100 and "100 of the 5,000 answers" in tab.inner_text("#legend")
    assert rows(tab, "slots")[-1] == ["4", "0", "-", "-"] and tab.inner_text(".best th") == "2"
