import pytest
from jobs import ROOT, run_examples

from tntcomm import testing

PAGES = [ROOT / "README.md", ROOT / "docs" / "collectives.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    testing.run(lambda: run_examples(page), 2, timeout=120)
