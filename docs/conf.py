"""Sphinx's settings. `make docs` builds the manual."""

import inspect
from typing import Any

from tntcomm._dispatch import Plan
from tntcomm.compat.horovod.tensorflow import SyncBatchNormalization
from tntcomm.keras.layers import SplitLayer

project = "tntcomm"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"
myst_heading_anchors = 3
add_module_names = False
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
html_theme_options = {"page_width": "1150px"}

# These pose as Keras's classes when they are saved, and would be listed as mere aliases.
for layer in (SplitLayer, SyncBatchNormalization):
    layer.__name__ = layer.__qualname__


def _sign_plan(app: Any, what: str, name: str, member: Any, *_: Any) -> tuple[str, None] | None:
    """Sphinx finds no signature for a compiled class."""
    is_plan = what == "class" and issubclass(member, Plan)
    return (str(inspect.signature(member)), None) if is_plan else None


def setup(app: Any) -> None:
    app.connect("autodoc-process-signature", _sign_plan)
