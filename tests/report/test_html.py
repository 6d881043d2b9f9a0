"""The report as a file, and in a real browser where Playwright and Chromium are installed."""

import re
import shutil

import onnx_ir as ir
import pytest

from onnx_memopt.cli import main
from tests.helpers import parse

MARKUP = "</script><!--<img src=x onerror=\"document.title='run'\">&amp;"
PAINTED = """id => {
    const canvas = document.getElementById(id);
    const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    const opaque = pixels.filter((alpha, index) => index % 4 == 3 && alpha > 200);
    return opaque.length * 4 / pixels.length;
}"""


def chain(length, name="n"):
    nodes = " ".join(f"v{i + 1} = {('Sin', 'Cos')[i % 2]}(v{i})" for i in range(length))
    model = parse(f"g(float[batch,64] v0) => (float[batch,64] v{length}) {{ {nodes} }}")
    for index, node in enumerate(model.graph):
        node.name = node.outputs[0].name = f"{name}{index}"
    return model


def report_of(model, folder, *words):
    ir.save(model, path := folder / "<b>model.onnx")
    report = folder / "report.html"
    assert main([*words, str(path), "--dim", "batch=4", "--report", str(report), "-q"]) == 0
    return report


@pytest.fixture(scope="module")
def small_report(tmp_path_factory):
    return report_of(chain(6, MARKUP), tmp_path_factory.mktemp("small"), "analyze")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the extra 'browser'")
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (program := next(found, None)) is None:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """Offline. An error in the page or a request for another file fails the test."""
    opened, errors, requests = browser.new_page(offline=True), [], []
    opened.on("pageerror", lambda error: errors.append(error))
    opened.on("console", lambda message: errors.append(message.text))
    opened.on("request", lambda request: requests.append(request.url))
    yield opened
    opened.close()
    assert (errors, len(requests)) == ([], 1)


def point_at(page, canvas, across, down):
    page.locator(canvas).scroll_into_view_if_needed()
    box = page.locator(canvas).bounding_box()
    page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])
    return page.locator("#tip").inner_text()


def test_the_file_refers_to_nothing_and_holds_no_markup_from_the_model(small_report):
    text = small_report.read_text()
    assert not re.search(r"https?:|<link|<img|<b>model|<!--|@import|url\(", text)
    assert text.count("</script>") == 2


def test_the_main_command_writes_one_too(tmp_path):
    words = ("-o", str(tmp_path / "out.onnx"), "--no-verify", "--no-measure")
    text = report_of(chain(6), tmp_path, *words).read_text()
    for expected in ("peak after, estimated", "buffer-share", "What blocked a greater saving"):
        assert expected in text


def test_the_charts_are_drawn_and_names_stay_text(page, small_report):
    page.goto(small_report.as_uri())
    page.uncheck("#same-scale")
    for canvas in ("profile-0", "profile-1", "arena"):
        assert page.evaluate(PAINTED, canvas) > 0.3
    assert MARKUP in point_at(page, "#profile-0", 0.5, 0.5)
    chains = [point_at(page, "#arena", 0.4, down) for down in (0.25, 0.75)]
    assert any(f"overwritten by {MARKUP}" in details for details in chains)
    assert page.title() == "Memory of <b>model.onnx"
    assert page.locator("img").count() == 0


@pytest.mark.slow
def test_a_single_node_of_ten_thousand_can_be_found(page, tmp_path):
    report = report_of(chain(10_000), tmp_path, "analyze")
    assert report.stat().st_size < 5_000_000
    page.goto(report.as_uri())
    arena = page.locator("#arena")
    for _ in range(3):
        point_at(page, "#arena", 0.5, 0.5)
        page.mouse.down()
        point_at(page, "#arena", 0.6, 0.5)
        page.mouse.up()
    first, end = map(int, arena.get_attribute("data-view").split("-"))
    assert 5 < end - first < 20
    assert first < int(re.findall(r"step (\d+):", point_at(page, "#arena", 0.5, 0.5))[0]) <= end
    arena.dblclick()
    assert arena.get_attribute("data-view") == "0-10000"
    page.fill("#search", "no such tensor")
    assert page.evaluate(PAINTED, "arena") < 0.05
