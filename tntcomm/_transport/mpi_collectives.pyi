from typing import Any, Self, final

def bind(module: Any) -> None: ...

@final
class MpiCollectives:
    def __new__(cls, comm: Any, tag: int) -> Self: ...
