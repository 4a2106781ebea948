from typing import NamedTuple
class Config(NamedTuple):
    chunk: int
    keys: int
    values: int
    warps: int
    stages: int
    precision: str
    inverse_precision: str
