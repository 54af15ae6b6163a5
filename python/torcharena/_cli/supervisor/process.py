"""One process of the job, and what its own memory is made of."""

from collections import Counter
from dataclasses import dataclass, field

from ... import _native as native
from ..._report.thresholds import MIB
from ..link import Bulletin, Hello
from .proc import Origin, Status

# This much more or less of files is worth finding out which they are.
FILE_STEP_BYTES = 8 * MIB


@dataclass(eq=False)
class Process:
    pid: int
    origin: Origin = field(default=Origin("", 0, False))
    status: Status = field(default=Status(0, 0, 0, 0))
    readings: int = 0
    # How far it had been above its present size, between the last two readings.
    spike: int = 0
    # The same, if that was in a file which it has unmapped since.
    file_spike: int = 0
    is_reading_files: bool = False
    # The anonymous bytes that it was forked with.
    inherited: int | None = None
    # The anonymous and the shared bytes that count for other processes.
    anonymous_discount: int = 0
    shared_discount: int = 0
    # Its copies of the pages of mapped files.
    written: int = 0
    # These come from inside it, once it has imported torch.
    gauges: native.Gauges | None = None
    bulletin: Bulletin | None = None
    paged: int = 0

    peak_bytes: int = 0
    own_bytes: int = 0
    copied_bytes: int = 0

    @property
    def name(self) -> str:
        return self.bulletin.name if self.bulletin else self.origin.command

    @property
    def is_exiting(self) -> bool:
        return bool(self.bulletin and self.bulletin.is_final)

    def introduce(self, gauges: native.Gauges, hello: Hello) -> None:
        self.gauges, self.inherited = gauges, hello.inherited_bytes
        # If it was read before it spoke, it had grown by then.
        self.anonymous_discount = hello.inherited_bytes or 0

    def update(self, origin: Origin, status: Status, has_data_files: bool = False) -> None:
        if origin.is_forked and not self.readings:
            self.inherited = self.inherited or status.anonymous
            self.anonymous_discount, self.shared_discount = self.inherited, status.shared
        elif self.inherited is not None and not origin.is_forked:  # it has called `exec`
            self.inherited = self.gauges = None
            self.anonymous_discount = self.shared_discount = self.peak_bytes = 0
        is_higher = status.highest > self.status.highest and self.readings > 0
        self.spike = max(status.highest - status.resident, 0) * is_higher
        change = status.in_files - self.status.in_files
        was_in_files = change < -FILE_STEP_BYTES or (has_data_files and self.is_reading_files)
        self.file_spike, self.is_reading_files = self.spike * was_in_files, change > MIB
        self.spike -= self.file_spike
        self.origin, self.status, self.readings = origin, status, self.readings + 1
        self.peak_bytes = max(self.peak_bytes, status.highest)

    def parts(self, has_spiked: bool) -> Counter[str]:
        """Its own bytes that are in no file. Untouched pages make the gauges read too high, so each
        kind gets only what those before it have left."""
        anonymous = self.status.anonymous + self.spike * has_spiked
        left, grown = anonymous - self.anonymous_discount, anonymous - (self.inherited or 0)
        imports, tensors, arrays, self.paged = self.gauges.take() if self.gauges else (0, 0, 0, 0)
        parts = Counter[str]()
        for kind, most in (
            ("copied", left - max(grown, 0)),
            ("libraries", imports),
            ("tensors", tensors + self.written),
            ("numpy", arrays),
            # As it exits, torch runs through libraries that it has not needed before.
            ("other", left - self.spike * has_spiked * self.is_exiting),
        ):
            parts[kind] = max(min(most, left), 0)
            left -= parts[kind]
        parts["libraries"] += max(left, 0)
        parts["shared"] = max(self.status.shared - self.shared_discount, 0)
        self.own_bytes = max(self.own_bytes, parts.total())
        self.copied_bytes = max(self.copied_bytes, parts["copied"] * (self.inherited is not None))
        return parts
