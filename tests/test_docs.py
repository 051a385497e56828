"""The manual's links lead somewhere, and its API reference covers what is public."""

import argparse
import importlib
import inspect
import re
from collections import Counter
from operator import attrgetter
from urllib.parse import unquote, urlsplit

import pytest
from folders import ROOT
from markdown_it import MarkdownIt

import codegen
from codegen.cli import _COMMANDS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs/api.md"
PUBLIC = [*codegen.__all__, *(f"plan.{name}" for name in codegen.plan.__all__)]
FUNCTIONS = [name for name in PUBLIC if inspect.isfunction(attrgetter(name)(codegen))]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    inline = (child for token in parse(page) for child in token.children or ())
    return [target for child in inline if (target := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """As GitHub makes them from the headings: a repeated one gets a number."""
    tokens = parse(page)
    headings = (tokens[at + 1].children for at, token in enumerate(tokens) if token.type == "heading_open")
    titles = ("".join(child.content for child in heading) for heading in headings)
    slugs = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{slug}-{number}" if number else slug for slug, count in slugs.items() for number in range(count)}


def resolves(page, link):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / unquote(url.path) if url.path else page
    return target.exists() and (not url.fragment or unquote(url.fragment) in anchors(target))


def section(title):
    """The reference's text from this heading to the next."""
    found = re.search(rf"^#+ {re.escape(title)}\n(.*?)(?=^#+ |\Z)", REFERENCE.read_text(encoding="utf-8"), re.M | re.S)
    assert found, f"docs/api.md has no section {title!r}"
    return found[1]


def unnamed(names, text):
    """Those that start no code span, such as `--tp N` or `codegen.plan`."""
    return [name for name in names if not re.search(rf"`(codegen\.)?{re.escape(name)}[` ]", text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} - set(links(PAGES[0])) == set()


def test_the_reference_names_everything_public():
    assert unnamed(PUBLIC, REFERENCE.read_text(encoding="utf-8")) == []


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_reference_has_each_signature_and_describes_its_parameters(name):
    parameters = inspect.signature(attrgetter(name)(codegen)).parameters
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters.values()])
    _, shown, description = re.split(r"```(?:python)?", section(name), maxsplit=2)
    assert re.sub(r"\s", "", shown).replace(",)", ")") == f"codegen.{name}{signature}".replace(" ", "")
    assert unnamed(parameters, description) == []


@pytest.mark.parametrize("command", _COMMANDS)
def test_the_reference_describes_each_option(command):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"codegen.cli.{command.replace('-', '_')}").add_arguments(parser)
    names = [name for each in parser._actions for name in each.option_strings or [each.metavar or each.dest.upper()]]
    assert unnamed(names, section(f"codegen {command}")) == []


def test_the_reference_describes_each_environment_variable():
    folders = ("codegen", "check", "plan", "runtime")
    source = "".join(file.read_text(encoding="utf-8") for folder in folders for file in (ROOT / folder).rglob("*.py"))
    variables = sorted(set(re.findall(r'"(CODEGEN_[A-Z_]+)"', source)))
    assert variables
    assert unnamed(variables, section("Environment variables")) == []
