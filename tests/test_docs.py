import re

import pytest
from jobs import ROOT

from tntcomm import testing

PAGES = [ROOT / "README.md", ROOT / "docs" / "collectives.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples
    testing.run(lambda: [exec(example, {}) for example in examples], 2, timeout=120)
