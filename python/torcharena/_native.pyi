from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from types import CodeType, SimpleNamespace, TracebackType
from typing import (
    Any,
    ClassVar,
    Final,
    Literal,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    final,
    type_check_only,
)

import torch
from typing_extensions import disjoint_base

from ._lines import Line

__all__ = [
    "LEAK_BYTES",
    "LEAK_PASSES",
    "VERSION",
    "Access",
    "Alarm",
    "Arena",
    "ArenaTotals",
    "Budget",
    "Capture",
    "Cause",
    "Farewell",
    "Fate",
    "Finding",
    "Gauges",
    "Handle",
    "HandleEnd",
    "History",
    "Holder",
    "Members",
    "Next",
    "PinnedBy",
    "Purpose",
    "ReleaseRecord",
    "Root",
    "Sign",
    "Starter",
    "StorageIds",
    "after_fork_in_child",
    "anonymous_bytes",
    "array_rows",
    "before_exit",
    "birth_count",
    "catch_sigterm",
    "census_of_process",
    "configure_job",
    "connect",
    "construct_natively",
    "count_a_birth",
    "data_files",
    "die_with_parent",
    "enforce_memory_limit",
    "family",
    "find_again",
    "first_model_use",
    "follow_arrays",
    "format_size",
    "has_grown",
    "hooks",
    "imported_bytes",
    "inheritance",
    "is_released",
    "join_job",
    "keep",
    "kept_bytes",
    "least_limit",
    "list_modules",
    "listen_for_model_use",
    "load_adapter",
    "mapped_weights",
    "memory_settings",
    "outside_pool",
    "paging",
    "parse_limit",
    "paths_to",
    "prepare_job",
    "release",
    "release_record",
    "release_sigterm",
    "replace_starter",
    "resumable_checks",
    "schedule_census",
    "shut_down",
    "start_gauges",
    "starter",
    "stats",
    "tensors_in",
    "trim",
    "user_line",
    "wait_for_work",
    "warn_on_use",
]

LEAK_BYTES: Final[int]
LEAK_PASSES: Final[int]
VERSION: Final[str]

_T = TypeVar("_T")
_Size: TypeAlias = int | float | str
# The keys are text or `torch.device`, and a mapping is invariant in those.
_Limit: TypeAlias = _Size | Mapping[Any, _Size | None]

@final
class Cause:
    LOCALS: ClassVar[Cause]
    ALL: ClassVar[Cause]
    ADOPT: ClassVar[Cause]
    RELEASE: ClassVar[Cause]
    CLOSE: ClassVar[Cause]

@final
class Fate:
    DISOWNED: ClassVar[Fate]
    FREED: ClassVar[Fate]
    QUEUED: ClassVar[Fate]

@final
class HandleEnd:
    CLOSED: ClassVar[HandleEnd]
    TRANSFERRED: ClassVar[HandleEnd]
    CLAIMED: ClassVar[HandleEnd]

@final
class PinnedBy:
    VIEW: ClassVar[PinnedBy]
    NUMPY: ClassVar[PinnedBy]
    GRAD: ClassVar[PinnedBy]
    GRAPH: ClassVar[PinnedBy]

@final
class Purpose:
    ORDINARY: ClassVar[Purpose]
    UNSCOPED: ClassVar[Purpose]
    LEAK_CHECK: ClassVar[Purpose]
    WHOLE_PROGRAM: ClassVar[Purpose]

@final
class ReleaseRecord:
    dtype: str
    shape: list[int] | None
    born: Line | None
    released: Line
    cause: Cause
    variable: str | None

@final
class Root:
    VARIABLE: ClassVar[Root]
    EXIT_CALLBACK: ClassVar[Root]
    AUTOCAST_CACHE: ClassVar[Root]
    GARBAGE: ClassVar[Root]
    UNNAMED: ClassVar[Root]

@final
class Access:
    ATTRIBUTE: ClassVar[Access]
    ITEM: ClassVar[Access]
    HIDDEN: ClassVar[Access]
    OMITTED: ClassVar[Access]

@final
class Holder:
    root: Root
    name: str
    code: int | None
    is_users: bool
    steps: list[tuple[Access, str]]

@final
class Members:
    TENSORS: ClassVar[Members]
    ARRAYS: ClassVar[Members]
    OBJECTS: ClassVar[Members]

@final
class Finding:
    members: Members
    device: str
    born: Line | None
    pinned_born: Line | None
    stack: list[Line]
    count: int
    direct_bytes: int
    pinned_by: PinnedBy | None
    pinned_count: int
    pinned_bytes: int
    charged_bytes: int
    graph_nodes: int
    unmeasured: int
    storages: list[tuple[int, int, int, int]]
    holder: Holder | None
    pattern: int
    root_variable: tuple[str, int, int] | None
    collection: Holder | None
    owner: int | None
    slots: int
    filled: int
    shape: list[int]
    birth_times: int
    first_birth: int
    last_birth: int
    is_state: bool
    is_kept: bool
    was_reported: bool
    is_fake: bool
    is_bounded: bool
    is_one_forward: bool
    is_made_anew: bool
    is_small_view: bool
    has_grad_graph: bool

@final
class StorageIds: ...

@final
class Starter: ...

@final
class Gauges:
    def __new__(cls, path: str) -> Self: ...
    def take(self) -> tuple[int, int, int, int]: ...

@final
class Sign:
    SURVIVORS: ClassVar[Sign]
    CLIMB: ClassVar[Sign]
    LONG_CLIMB: ClassVar[Sign]

@final
class Alarm:
    sign: Sign
    arena: Line
    name: str | None
    passes: int
    frees_graphs: bool
    measured_since: int
    outside_pool: tuple[int, int] | None

@final
class Next:
    WAIT: ClassVar[Next]
    LOOK_SOON: ClassVar[Next]
    STOP: ClassVar[Next]

@final
class ArenaTotals:
    line: Line
    parent: Line | None
    name: str | None
    passes: int
    born: int
    released: int
    kept: int
    escaped: int
    peak_bytes: int

@final
class History:
    timeline: list[tuple[float, int]]
    arenas: list[ArenaTotals]

@type_check_only
class _ProcessStats(TypedDict):
    live_tensors: int
    live_bytes: int
    peak_bytes: int
    reserved_bytes: int

@type_check_only
class _Callbacks(Protocol):
    def released_error(self, record: ReleaseRecord | None, /) -> Exception: ...
    def freed_graph_error(self, arena: Line, /) -> Exception: ...
    def closed_error(self, label: str, made: Line, how: HandleEnd, end: Line, /) -> Exception: ...
    def warn_unclosed(self, label: str, made: Line, fate: Fate, /) -> None: ...
    def judge_watch(
        self, alarm: Alarm, findings: list[Finding], notes: dict[str, Any], /
    ) -> Next: ...
    def module_call(self) -> int | None: ...
    def gpu_bytes(self) -> int | None: ...
    def warn_once(self, text: str, line: Line, /) -> None: ...
    def warn_of_being_off(self, what: str, line: Line, /) -> None: ...
    def mark_dry_run(self, tensor: torch.Tensor, record: ReleaseRecord, /) -> None: ...
    def warn_dry_run_close(self, label: str, arena: Line, /) -> None: ...
    def drop_native_state(self, module: torch.nn.Module, line: Line, /) -> None: ...
    def advise_on_refusal(
        self, error: BaseException, traces: list[Mapping[str, Any]], /
    ) -> None: ...
    def check_for_leaks(self, block: Any, /) -> None: ...
    def census_is_due(self) -> None: ...
    def sigterm_has_arrived(self) -> None: ...
    def cover_threads(self, variable: ContextVar[object], /) -> None: ...
    def follow_cuda_graphs(self) -> None: ...
    def responding_task(self) -> object: ...
    def gpu_count(self) -> int: ...
    def frame_callback(self) -> object: ...

_Born: TypeAlias = Line | None
_PeakRow: TypeAlias = tuple[str, int, int, tuple[_Born, _Born, str | None, str]]
_Timeline: TypeAlias = tuple[str, list[float], list[tuple[_Born, list[int]]]]
_Profile: TypeAlias = tuple[
    list[_PeakRow], list[_PeakRow], list[_Timeline], dict[str, int], list[dict[str, Any]]
]

@disjoint_base
class Budget:
    def __new__(cls, limit: _Limit | None, *, name: str | None = None) -> Self: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        _class: type[BaseException] | None,
        error: BaseException | None,
        _traceback: TracebackType | None,
        /,
    ) -> None: ...
    def _stats(self, device: object) -> tuple[int, int, int]: ...
    def _census(self) -> list[Finding]: ...

@final
class Capture:
    def __new__(cls, is_early: bool) -> Self: ...
    def end(self) -> None: ...
    @staticmethod
    def any_is_open() -> bool: ...

@final
class Farewell:
    function: Callable[[], object] | None
    def __new__(cls) -> Self: ...

@disjoint_base
class Arena:
    def __new__(cls, *_arguments: Any, **_keywords: Any) -> Self: ...
    def __init__(
        self,
        name: str | None = None,
        *,
        limit: _Limit | None = None,
        spill: bool | str | PathLike[str] | None = None,
        release: Literal["locals", "all", "none"] = "locals",
        free_graphs: bool = False,
        dry_run: bool = False,
        profile: bool = False,
    ) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        cls: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
        /,
    ) -> None: ...
    def escape(self, obj: _T) -> _T: ...
    def adopt(self, obj: _T) -> _T: ...
    def _set_purpose(self, purpose: Purpose, stacks: bool) -> None: ...
    def _copy_options(self, decorator: Arena, code: CodeType | None) -> None: ...
    def _has_limit_and_profile(self) -> tuple[bool, bool]: ...
    def _spilled(self) -> dict[str, int]: ...
    def _stats(self, device: object) -> tuple[int, int, int, int, int, int]: ...
    def _devices(self) -> list[str]: ...
    def _census(self, globals: dict[str, Any] | None, searches_heap: bool) -> list[Finding]: ...
    def _profile(self) -> _Profile | None: ...
    def _explain(self, error: BaseException) -> bool: ...
    def _traces(self, wants_refusal: bool) -> list[Mapping[str, Any]]: ...
    def _history(self) -> History: ...

@disjoint_base
class Handle:
    def __new__(cls, *_arguments: Any, **_keywords: Any) -> Self: ...
    def close(self) -> None: ...
    def __enter__(self) -> Any: ...
    def __exit__(
        self,
        cls: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
        /,
    ) -> None: ...
    def _own(self, obj: object, label: str) -> None: ...
    def _share(self, obj: object) -> None: ...
    def _borrow(self) -> AbstractContextManager[Any, None]: ...
    def _replace(self, obj: object) -> None: ...
    def _hold(self, address: object, free: object, nbytes: int, label: str) -> None: ...
    def _object(self) -> Any: ...
    def _transfer(self, ticket: Handle) -> None: ...
    def _claim(self, handle: Handle) -> None: ...
    def _abandon(self) -> None: ...

def load_adapter(path: str, major: int, minor: int) -> None: ...
def connect(host: SimpleNamespace) -> None: ...
def construct_natively(subclass: type[Arena]) -> None: ...
def after_fork_in_child() -> None: ...
def shut_down() -> None: ...
def hooks() -> list[tuple[str, str, list[str], list[str]]]: ...
def keep(obj: object) -> None: ...
def release(obj: object) -> None: ...
def is_released(obj: object) -> bool: ...
def stats(device: object) -> _ProcessStats: ...
def trim() -> None: ...
def birth_count() -> int: ...
def census_of_process() -> tuple[list[Finding], StorageIds]: ...
def paths_to(obj: object, codes: list[int], names: list[tuple[int, str]]) -> list[str]: ...
def outside_pool() -> int | None: ...
def schedule_census(births: int) -> None: ...
def first_model_use() -> int | None: ...
def listen_for_model_use() -> int: ...
def find_again(roots: list[tuple[str, int, int]]) -> dict[str, Any]: ...
def tensors_in(obj: object) -> list[torch.Tensor]: ...
def release_record(tensor: object) -> ReleaseRecord | None: ...
def warn_on_use(tensor: torch.Tensor, text: str) -> None: ...
def resumable_checks() -> list[Line]: ...
def user_line() -> Line: ...
def format_size(bytes: int) -> str: ...
def parse_limit(limit: object) -> int: ...
def before_exit(function: Callable[[], object]) -> None: ...
def catch_sigterm() -> bool: ...
def release_sigterm() -> None: ...
def wait_for_work(seconds: float) -> tuple[bool, bool]: ...
def has_grown() -> bool: ...
def anonymous_bytes() -> int | None: ...
def imported_bytes() -> int: ...
def start_gauges(is_forked: bool) -> int: ...
def follow_arrays(api: object, trusted_file: str) -> None: ...
def array_rows() -> list[_PeakRow]: ...
def mapped_weights() -> tuple[list[_PeakRow], list[str]]: ...
def list_modules() -> None: ...
def count_a_birth() -> None: ...
def starter() -> Starter | None: ...
def replace_starter(starter: Starter | None) -> Starter | None: ...
def family(root: int) -> list[int]: ...
def data_files(process: int) -> list[tuple[str, int, int, int]]: ...
def die_with_parent() -> None: ...
def least_limit(bytes: int) -> int: ...
def inheritance() -> object: ...
def kept_bytes(device: object) -> int: ...

@type_check_only
class _Paging(TypedDict):
    limit_bytes: int | None
    moved_bytes: int
    written_bytes: int
    read_bytes: int
    waited_seconds: float

def memory_settings(size: object, folder: object) -> tuple[int | None, Path | None]: ...
def prepare_job(limit: int, folder: Path | None) -> Path: ...
def join_job(path: str | None) -> Path: ...
def configure_job(limit: int | None, folder: Path | None) -> tuple[int | None, Path | None]: ...
def enforce_memory_limit(objects: Sequence[object]) -> None: ...
def paging() -> _Paging: ...
