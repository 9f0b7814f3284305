from typing import Any

import numpy as np

def materialise(
    description: bytes, packed: np.ndarray[Any, Any], rank: int = 0, size: int = 0
) -> Any: ...
