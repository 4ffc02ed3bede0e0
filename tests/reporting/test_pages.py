from html.parser import HTMLParser

import pytest
from helpers import labelled, small_cnn
from rich.console import Console

import unfooled as uf

NASTY = "<script>alert(1)</script> [/red] $\\frac$"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.addresses = set(), "", []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report():
    net = small_cnn()
    net.class_names = [NASTY, "b", "c", "d"]
    return uf.audit(net.train(), *labelled(net, 40), [uf.Linf(0.01), uf.Linf(0.005)], model_name=NASTY)


def test_pages_are_self_contained_and_names_stay_text(report):
    audit, comparison = (
        uf.reporting.audit_page(report),
        uf.reporting.comparison_page(uf.compare(report, report), [NASTY, "b"]),
    )
    for page in Page(audit), Page(comparison):
        assert NASTY in page.text
        assert "script" not in page.tags
        assert all(address.startswith("data:") for address in page.addresses)
    text = Page(audit).text
    assert text.index(f"{report.robust_accuracy:.1%} accuracy under attack") < text.index("train-mode")


def test_terminal_tables_keep_names_as_text(report):
    console = Console(record=True, width=300)
    console.print(
        uf.reporting.comparison_table(uf.compare(report, report), [NASTY, "b"]), uf.reporting.audit_table(report)
    )
    text = console.export_text()
    assert NASTY in text
    assert "train-mode (handled)" in text
