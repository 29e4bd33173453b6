"""The manual's code runs, its links lead somewhere, and it names every setting."""

import inspect
import re
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from docs import generate
from featviz.cli.settings import Input, Settings
from featviz.methods.recipe import Recipe
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
@pytest.mark.downloads
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), page, "exec"), {"__name__": "docs"})


def test_links_lead_somewhere():
    links = [
        (page, x)
        for page in PAGES
        for x in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_find_their_heading(page):
    for link, anchor in re.findall(r"\]\(([\w./-]*)#([^)]+)", page.read_text(encoding="utf-8")):
        text = (page.parent / link if link else page).read_text(encoding="utf-8")
        headings = re.findall(r"^#+ (.+)", text.lower(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], link


@pytest.mark.parametrize("path", generate.FILES, ids=lambda path: path.name)
def test_the_help_and_the_reference_are_up_to_date(path):
    assert path.read_text(encoding="utf-8") == generate.FILES[path](), (
        "run: python -m docs.generate"
    )


@pytest.mark.parametrize("schema", [Settings, Input, Recipe])
def test_every_key_has_a_row_that_describes_it(schema):
    text = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"^\| `([\w.]+)` \|.*\| (.+?) \|$", text, re.MULTILINE))
    prefix = {Settings: "", Input: "input.", Recipe: "method."}[schema]
    for key, field in schema.model_fields.items():
        assert key == "input" or rows[prefix + key] == field.description


@pytest.mark.parametrize("name", generate.CALLS)
def test_every_public_argument_is_described(name):
    call = generate.CALLS[name]
    described = re.findall(r"^    (\w+): \S", inspect.getdoc(call), re.MULTILINE)
    assert described == [x for x in inspect.signature(call).parameters if x != "self"]


def test_every_imported_package_is_declared():
    declared = {Requirement(x).name.lower().replace("_", "-") for x in metadata.requires("featviz")}
    source = "\n".join(x.read_text(encoding="utf-8") for x in (ROOT / "featviz").rglob("*.py"))
    imported = set(re.findall(r"^\s*(?:import|from(?= \S+ import)) (\w+)", source, re.MULTILINE))
    providers = metadata.packages_distributions()
    for module in imported - sys.stdlib_module_names - {"featviz"}:
        assert declared & {x.lower().replace("_", "-") for x in providers[module]}, module
