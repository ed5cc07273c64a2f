from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, final

__all__ = [
    "COUNTED",
    "VERSION",
    "JoinOptions",
    "Member",
    "Mock",
    "Packing",
    "PreparedWeight",
    "execute",
    "flush_logs",
    "kernel",
    "note_fork",
    "prepare",
    "refuse",
    "reserve",
    "reserve_collective",
    "row_block",
    "save_case",
]

COUNTED: str
VERSION: str

# Tensors by the name of their role, or by MindSpeed's. It must be a dict.
_Operands: TypeAlias = Mapping[str, object]
# weight_layout, activation, uneven and tp2d_config.
_Keywords: TypeAlias = tuple[object, object, object, object]
# gated, residual, norm_weight, norm_eps, norm_offset and counts.
_Around: TypeAlias = tuple[object, object, object, object, object, object]
# The keyword, the role and the dtype or None, of each operand that is not at hand.
_Stated: TypeAlias = Sequence[tuple[str, str, object]]

@final
class JoinOptions:
    def __new__(
        cls,
        device: str | None,
        reduction: str,
        timeout: float,
        threads: int | None,
        checked: bool,
        exit_on_lost_work: bool,
    ) -> JoinOptions: ...

@final
class Member:
    @staticmethod
    def from_env(name: str, options: JoinOptions) -> Member: ...
    @staticmethod
    def on_host(
        name: str, rank: int, size: int, process: tuple[int, int] | None, job: str, options: JoinOptions
    ) -> Member: ...
    @staticmethod
    def from_store(store: object, rank: int, size: int, options: JoinOptions) -> Member: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def backend(self) -> str | None: ...
    @property
    def has_failed(self) -> bool: ...
    def join(self) -> None: ...
    def set_timeout(self, seconds: float) -> None: ...
    def flops(self, op: str | None, reset: bool) -> int: ...
    def barrier(self) -> None: ...
    def synchronize(self) -> None: ...
    def status(self) -> None: ...
    def abort(self, reason: str) -> None: ...
    def close(self) -> None: ...
    def leave(self) -> None: ...

@final
class Mock:
    def __new__(cls, size: int) -> Mock: ...
    def inject(self, rank: int, call: int, fault: str, seconds: float) -> None: ...
    def members(self, options: JoinOptions) -> list[Member]: ...
    def calls(self, rank: int) -> list[dict[str, Any]]: ...

@final
class Packing:
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def input_scale_at(self) -> int | None: ...

@final
class PreparedWeight:
    @property
    def k(self) -> int: ...
    @property
    def n(self) -> int: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def _operands(self) -> tuple[Any, str | None]: ...
    def __copy__(self) -> PreparedWeight: ...
    def __deepcopy__(self, memo: object, /) -> PreparedWeight: ...

def execute(
    member: Member, op: str, operands: _Operands, keywords: _Keywords | None, around: _Around | None
) -> None: ...
def kernel(
    member: Member,
    op: str,
    operands: _Operands,
    keywords: _Keywords | None,
    around: _Around | None,
    fuse: bool,
    compare_shards: bool,
) -> None: ...
def prepare(member: Member, arguments: tuple[object, ...]) -> PreparedWeight: ...
def reserve(
    member: Member,
    op: str,
    operands: _Operands,
    keywords: tuple[_Keywords, _Around],
    stated: _Stated,
    rows: int,
    tune: bool,
) -> str: ...
def reserve_collective(
    member: Member, op: str, like: object, around: _Around, stated: _Stated, most_rows: int
) -> None: ...
def save_case(
    member: Member,
    path: object,
    op: str,
    operands: _Operands,
    keywords: tuple[_Keywords, _Around],
    stated: _Stated,
    results: tuple[object, object, object],
) -> None: ...
def refuse(member: Member, op: object, error: BaseException) -> NoReturn: ...
def row_block(rows: int, ranks: int, rank: int) -> tuple[int, int]: ...
def flush_logs() -> None: ...
def note_fork() -> None: ...
