from typing import Any

import numpy as np

class Timeline:
    @property
    def groups(self) -> list[str]: ...
    @property
    def dropped(self) -> int: ...
    def latest(self) -> np.ndarray[Any, Any]: ...
