"""Sphinx's settings. `make docs` builds the manual."""

import functools
import inspect

from tntcomm.compat.horovod.tensorflow import SyncBatchNormalization
from tntcomm.keras.layers import SplitLayer

project = "tntcomm"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"
myst_heading_anchors = 3
add_module_names = False
autodoc_mock_imports = ["jax"]
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
html_theme_options = {"page_width": "1150px"}

# These pose as Keras's classes when they are saved, and would be listed as mere aliases.
for layer in (SplitLayer, SyncBatchNormalization):
    layer.__name__ = layer.__qualname__
    layer.__signature__ = inspect.signature(functools.partial(vars(layer)["__init__"], None))
