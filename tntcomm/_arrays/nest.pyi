from collections.abc import Callable
from typing import Any

def map_leaves(function: Callable[[Any], Any], value: Any) -> Any: ...
