from typing import Self, final

@final
class Mapping:
    def __new__(cls, length: int, descriptor: int = -1) -> Self: ...
