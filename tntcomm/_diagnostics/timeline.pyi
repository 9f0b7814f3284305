from typing import Any, final

import numpy as np

@final
class Timeline:
    @property
    def groups(self) -> list[str]: ...
    @property
    def count(self) -> int: ...
    def latest(self) -> np.ndarray[Any, Any]: ...
