from typing import Any, Self, final

@final
class MpiTransport:
    def __new__(cls, module: Any, comm: Any, has_ulfm: bool) -> Self: ...
