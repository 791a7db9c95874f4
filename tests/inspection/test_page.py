from html.parser import HTMLParser

import pytest
from selenium.webdriver import ActionChains
from torch import nn

import ruda_compile as rc
from ruda_compile.compiler.compiler import plan
from ruda_compile.compiler.report import amount
from ruda_compile.inspection.page import render_page
from ruda_compile.planning.cluster import Cluster
from tests.inspection.browser import chromium
from tests.models import feature_batch

MARKUP = "</script><b id='markup'>&amp;\"<!--"


class OddNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module(MARKUP, nn.Sequential(nn.Linear(5, 64), nn.GELU(), nn.Linear(64, 3)))

    def forward(self, x, y):
        return nn.functional.mse_loss(self.get_submodule(MARKUP)(x), y)  # <b id='markup'>


@pytest.fixture(scope="module")
def planned():
    return plan(OddNames(), feature_batch(4), mesh=rc.Mesh(2))


@pytest.fixture(scope="module")
def page(planned, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "step.html"
    path.write_text(render_page(planned, MARKUP, Cluster()), encoding="utf-8")
    with chromium() as browser:
        browser.get(path.as_uri())
        yield browser
        assert not browser.get_log("browser")


def found(page, selector):
    return page.find_elements("css selector", selector)


def text(page, selector):
    return found(page, selector)[0].get_property("textContent")


def test_the_file_refers_to_nothing_and_names_add_no_tags(planned):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(render_page(planned, MARKUP, Cluster()))
    assert [tag for tag, _ in tags if tag in ("script", "b")] == ["script", "script"]
    assert not any({"src", "href"} & attributes.keys() for _, attributes in tags)


def test_names_stay_text_and_every_kernel_shows_its_source(page, planned):
    assert text(page, "h1") == MARKUP
    assert amount(planned.report().peak_bytes_per_rank, "B") in text(page, "#figures")
    shown, details = {}, ""
    for block in found(page, "#blocks button"):
        block.click()
        for kernel in found(page, ".node[data-kind=kernel]"):
            kernel.click()
            shown[f"{text(page, 'h3')}.cpp"] = text(page, ".code")
            details += text(page, "#detail")
    assert shown == {f"{name}.cpp": planned.source()[f"{name}.cpp"] for name in planned.report().kernels}
    assert MARKUP in details and "# <b id='markup'>" in details
    assert not found(page, "#markup")


def test_the_timeline_leads_to_the_graph_and_zooms(page):
    (chart,) = found(page, "#chart")
    left, top = -chart.size["width"] // 2, -chart.size["height"] // 2
    ActionChains(page).move_to_element_with_offset(chart, left + 90, top + 43).click().perform()
    assert text(page, "#pointed").startswith("all_gather over all")
    assert (text(page, "h3"), text(page, "#blocks [aria-current=true]")) == ("gather", "forward")

    whole = text(page, "#chart")
    ActionChains(page).click_and_hold(chart).move_by_offset(200, 0).release().perform()
    assert text(page, "#chart") != whole
    found(page, "#whole")[0].click()
    assert text(page, "#chart") == whole
    assert len(found(page, "#chart .memory")) == 6
