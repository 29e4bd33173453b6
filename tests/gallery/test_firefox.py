"""The main walk and a report's downloads, in a second browser."""

import shutil
from pathlib import Path

import pytest

from tests.gallery.test_answers import BEST, address, site  # noqa: F401 (a fixture)

pytestmark = pytest.mark.slow


@pytest.fixture
def firefox(tmp_path):
    """Playwright drives only its own build, so the system's Firefox is driven by Selenium."""
    programs = [shutil.which(x) for x in ("firefox", "geckodriver")]
    if None in programs:
        pytest.skip("no firefox and geckodriver on PATH; conda-forge has both")
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.binary_location = str(Path(programs[0]).resolve())
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(tmp_path / "downloads"))
    with webdriver.Firefox(options, webdriver.FirefoxService(programs[1])) as driver:
        driver.implicitly_wait(20)
        yield driver


def until(firefox, holds):
    from selenium.webdriver.support.ui import WebDriverWait

    return WebDriverWait(firefox, 20).until(lambda _: holds())


def click(firefox, selector):
    firefox.find_element("css selector", selector).click()


def text(firefox, selector):
    return firefox.find_element("css selector", selector).text


def test_from_the_front_page_through_a_table_and_a_circuit_and_back(firefox, site, cli):  # noqa: F811
    cli(*BEST, "channel=dog", "steps=4", "seed=1")
    firefox.get(site("index.html"))
    click(firefox, "a.side-by-side")
    until(firefox, lambda: "seed=1" in text(firefox, "thead"))
    click(firefox, "#unit-0001 a")
    until(firefox, lambda: "dog" in text(firefox, "#unit-title"))
    until(firefox, lambda: firefox.find_element("id", "picture").get_property("naturalWidth"))
    click(firefox, "#graph a")
    until(firefox, lambda: text(firefox, "#unit-title").startswith("conv2"))
    click(firefox, "#photos a")
    until(firefox, lambda: "activation" in text(firefox, "#photo-title"))
    firefox.back()
    firefox.back()
    until(firefox, lambda: "dog" in text(firefox, "#unit-title"))
    firefox.get(site("*/index.html", "?q=puppy"))
    until(firefox, lambda: text(firefox, "#found-count").startswith("1 found"))


def test_a_reports_table_downloads(firefox, site, cli, tmp_path):  # noqa: F811
    for number, photo in enumerate(sorted(Path("photos").iterdir())):
        (folder := Path("sorted", ("cat", "dog")[number % 2])).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder)
    cli(*BEST, "input.mean=0", "task=evaluate", "images=sorted")
    cli("task=report")
    firefox.get(address("report.html"))
    click(firefox, "a[download='predictions.csv']")
    saved = tmp_path / "downloads/predictions.csv"
    until(firefox, lambda: saved.exists() and saved.read_bytes().count(b"\n") == 9)
