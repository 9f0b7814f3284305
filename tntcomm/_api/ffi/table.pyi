from tntcomm._errors import CommError

ADDRESS: int
PROCESS: int

def error_quoted_in(text: str) -> CommError | None: ...
