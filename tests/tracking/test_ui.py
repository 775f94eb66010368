"""`nanochat ui`, and MLflow's pages as Chromium shows them."""

import re
import shutil
import signal
import socket
import sys

import pytest

from helpers import answers, flags, free_port, mlflow_server, sigterm_after, wait_for
from journals import WrittenRun, val_bpb_at
from nanochat.tracking.mlflow.board import BOARD_TAG, board_path
from nanochat.tracking.mlflow.view import MlflowView

LINK = r"http://\S+board"


def test_an_address_that_cannot_be_used_is_refused(cli, tracking):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli("ui", "--port", taken.getsockname()[1]).refused("cannot listen on 127.0.0.1", "--port")
    assert cli("ui", "--port", 70000).refused("--port")


def start_ui(cli):
    process = cli.spawn(sys.executable, "-m", "nanochat", "ui", "--port", port := free_port())
    process.wait_for_output("Ctrl-C ends")
    return process, port


def is_beside_the_point(address):
    """Any other host, and MLflow's assistant, for which the server would look for a model provider."""
    return not address.startswith("http://127.0.0.1:") or "/mlflow/assistant" in address


@pytest.fixture
def page():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 2000, "height": 1400})
        page.route(is_beside_the_point, lambda route: route.abort())
        yield page


def train_unlike_runs(cli):
    """A sweep's two runs, and a resumed, an unfinished and an unpriced one. Returns the link that was printed."""
    cli.settings |= {"price_per_hour": 36, "report": 1}
    sweep = flags(cli.settings | {"run_name": None, "seeds": 0, "name": "lr", "vary": "matrix_lr=0.02,0.08"})
    assert cli("sweep", "--yes", *sweep).code == 0
    for name in ("resumed", "unfinished"):
        with sigterm_after(4):
            cli.train(run_name=name)
    cli.train(run_name="resumed")
    return re.search(LINK, cli.train(run_name="unpriced", price_per_hour=None, tracking=1).err)[0]


def check_pages(page, link, cli, our_server):
    from playwright.sync_api import expect

    runs = {run["name"]: run for run in cli("runs", "--json").json["runs"]}

    def check_table():
        for name, run in runs.items():
            row = page.locator(".ag-row", has=page.get_by_role("link", name=name, exact=True)).first
            cell = f'.ag-row[row-index="{row.get_attribute("row-index")}"] [col-id="{{}}"]'.format
            expect(page.locator(cell("metrics.`val_bpb`"))).to_contain_text(str(run["val_bpb"])[:6])
            expect(page.locator(cell("tags.`status`"))).to_have_text(run["status"])
            expect(page.locator(cell("params.`matrix_lr`"))).to_have_text("0.08" if "0.08" in name else "0.02")
            cost = page.locator(cell("metrics.`cost_usd`")).inner_text()
            if name == "unpriced":
                assert cost == "-"
            else:
                assert float(cost) == pytest.approx(run["cost_usd"], rel=1e-3) and len(cost) <= 9

    def check_picture(name):
        picture = page.locator(f"img[src$='{name}']")
        expect(picture).to_be_attached()
        wait_for(lambda: picture.evaluate("image => image.complete"))
        assert picture.evaluate("image => image.naturalWidth") > 900

    page.goto(link)
    check_table()
    if not our_server:
        page.get_by_role("button", name="Override saved view").click()
    page.get_by_role("link", name="resumed", exact=True).click()
    expect(page.get_by_text("--run-name=resumed-again")).to_be_attached()
    run_page = page.url.partition("?")[0]
    page.go_back()
    check_table()
    page.reload()
    check_table()

    page.get_by_role("link", name="lr", exact=True).click()
    check_picture("frontier.png")
    page.go_back()
    page.locator("label:has(input[value=CHART])").click()
    for axis, curves in (("cost_usd", runs.keys() - {"unpriced"}), ("Step", runs)):
        chart = page.locator(".js-plotly-plot", has=page.locator(".xtitle", has_text=axis)).first
        expect(chart.locator(".js-line")).to_have_count(2 * len(curves))  # MLflow draws each raw and smoothed
        drawn = chart.evaluate("plot => plot.data.filter(line => line.x?.length > 1).map(line => line.name)")
        assert set(drawn) == set(curves)
    page.goto(f"{run_page}/artifacts/report/report.md")
    check_picture("curves.png")


@pytest.mark.slow
def test_from_the_link_that_a_run_prints(cli, tracking, page, monkeypatch):
    with mlflow_server(tracking.tracking_uri) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        cli.settings["tracking"] = 1
        check_pages(page, link := train_unlike_runs(cli), cli, our_server=False)
        process, port = start_ui(cli)
        assert link in process.output and "Override saved view" in process.output and not answers(port)


@pytest.mark.slow
def test_from_nanochat_ui_which_keeps_up_with_the_store_and_ends_its_server(cli, page):

    process, port = start_ui(cli)  # with no database and no run yet
    train_unlike_runs(cli)
    process.wait_for_output("unpriced: finished")
    process.wait_for_output("resumed: finished")
    check_pages(page, re.search(LINK, process.output)[0], cli, our_server=True)
    process.send_signal(signal.SIGINT)
    assert process.exits_with(0) and not answers(port) and "warning" not in process.output


def written(name, **settings):
    WrittenRun(name, settings=settings).attempt().train(20).end()


def shown_text(element):
    """The characters that are on the screen, and that no ellipsis or edge of a cell hides."""
    return element.evaluate("""element => {
        const text = document.createTreeWalker(element, NodeFilter.SHOW_TEXT).nextNode(), range = new Range();
        return [...text.data].filter((_, at) => {
            range.setStart(text, at), range.setEnd(text, at + 1);
            const { x, y, width, height } = range.getBoundingClientRect();
            return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }).join("");
    }""")


@pytest.mark.slow
def test_on_a_laptop_the_bare_address_opens_a_readable_view_that_lasts(cli, page):
    from playwright.sync_api import expect

    for name in ("notes", "letters"):
        sweep = f"a-sweep-whose-name-is-much-longer-than-its-column-is-wide-data={name}-seed=0"
        written(sweep, data=f"/home/ann/projects/language-models/corpora/cleaned/{name}.txt")
    process, port = start_ui(cli)
    page.set_viewport_size({"width": 1280, "height": 800})
    name = page.get_by_role("link", name="letters-seed=0")

    def cell(column):
        return page.locator(f'.ag-row[row-index="0"] [col-id$=".`{column}`"]')

    def check_table():
        for column in ("val_bpb", "cost_usd"):
            expect(cell(column)).to_be_in_viewport(ratio=0.9)
        expect(page.get_by_role("button", name="Override saved view")).to_have_count(0)

    page.goto(f"http://127.0.0.1:{port}")
    check_table()
    assert re.search(r"cleaned/(notes|letters)\.txt$", shown_text(cell("data")))
    assert shown_text(name).endswith("data=letters-seed=0")
    name.click()
    expect(page.get_by_role("tab", name="Model metrics")).to_be_visible()
    expect(page.get_by_role("link", name="Model registry")).to_be_visible()  # which GenAI mode lacks
    page.go_back()
    check_table()
    page.reload()
    check_table()

    page.locator("label:has(input[value=CHART])").click()
    dollars = page.locator(".js-plotly-plot", has=page.locator(".xtitle", has_text="cost_usd")).first
    expect(dollars.locator(".js-line")).to_have_count(4)
    expect(dollars).to_be_in_viewport(ratio=0.9)
    expect(page.get_by_text("val_bpb against dollars", exact=False).last).to_be_in_viewport()
    title = page.locator("h4", has_text=re.compile("^val_bpb$")).first
    assert title.evaluate("title => getComputedStyle(title, '::after').content") == '" against dollars"'
    assert shown_text(name).endswith("letters-seed=0")
    page.mouse.move(900, 300)
    page.mouse.wheel(0, 500)
    expect(page.get_by_text("val_bpb by step")).to_be_attached()

    # A setting that comes to differ gets its column, and the user's own order stays.
    page.locator("label:has(input[value=TABLE])").click()
    page.locator('.ag-header-cell[col-id="metrics.`cost_usd`"]').click()
    page.wait_for_url(re.compile("orderByKey=[^&]*cost_usd"))
    written("deeper", depth=16)
    wait_for(lambda: "depth" in MlflowView().client.get_experiment("0").tags[BOARD_TAG], "the view to change")
    page.set_viewport_size({"width": 2000, "height": 900})
    page.goto(re.search(LINK, process.output)[0])
    expect(cell("depth")).to_be_visible()
    check_table()
    page.wait_for_url(re.compile("orderByKey=[^&]*cost_usd"))


@pytest.mark.slow
def test_the_server_is_on_loopback_and_ends_even_if_ui_is_killed(cli, tracking):
    import psutil

    process, port = start_ui(cli)
    family = psutil.Process(process.pid).children(recursive=True)
    listening = {tuple(each.laddr) for one in family for each in one.net_connections() if each.status == "LISTEN"}
    assert listening == {("127.0.0.1", port)}
    process.kill()
    wait_for(lambda: not any(one.is_running() and one.status() != "zombie" for one in family), "the server to end", 60)


@pytest.mark.slow
def test_the_chart_has_every_point_of_a_d12_and_of_its_branch_at_the_price_that_was_paid(cli, tracking, page):
    from playwright.sync_api import expect

    d12 = WrittenRun("d12", 2205, 250).attempt(price=72).train(1300)
    assert cli("sync").code == 0
    d12.attempt().train(2205, resume=1100).end()
    d12.branch("branch", 2000, 2300).attempt().train(2300).end()
    assert cli("sync").code == cli("reprice", "d12", "--price-per-hour", 36).code == cli("sync").code == 0
    with mlflow_server(tracking.tracking_uri) as url:
        page.goto(f"{url}/{board_path('0')}")
        expect(page.locator('.ag-row [col-id="tags.`parent.name`"]', has_text="d12")).to_have_count(1)
        page.locator("label:has(input[value=CHART])").click()
        chart = page.locator(".js-plotly-plot", has=page.locator(".xtitle", has_text="cost_usd")).first
        expect(chart.locator(".js-line")).to_have_count(4)
        drawn = chart.evaluate("plot => Object.fromEntries(plot.data.map(line => [line.name, [line.x, line.y]]))")
    steps = [*range(0, 2205, 250), 2205]
    seconds = [16 + step + 216 * (step > 1100) + 2 * (step == 2205) for step in steps]
    assert drawn["d12"][0] == pytest.approx([each / 100 for each in seconds])
    assert drawn["d12"][1] == pytest.approx([val_bpb_at(step) for step in steps])
    assert drawn["branch"][0] == pytest.approx([22.48, 24.98, 25.5])
