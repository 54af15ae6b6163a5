"""`--fail-over`: how much a peak may grow."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from ... import _native
from .reading import Saved, devices_of

# Tensors are counted exactly, but resident memory differs this much between two runs of a program.
JOB_NOISE = Fraction(2, 100)


@dataclass(frozen=True)
class Threshold:
    text: str
    bytes: int = 0
    percent: Fraction = Fraction(0)

    @classmethod
    def parse(cls, text: str) -> Self:
        text = text.strip()
        if match := re.fullmatch(r"([0-9]*\.?[0-9]+)\s*%", text):
            return cls(text, percent=Fraction(match[1]))
        # Zero is refused as a limit, but here it means that nothing may grow.
        if re.fullmatch(r"0+\s*([KMGT]i?)?B?", text, re.IGNORECASE):
            return cls(text)
        usage = "--fail-over takes a size such as 100MiB, or a percentage such as 2.5%"
        if "%" in text:
            raise ValueError(f"{usage}, not {text!r}.")
        try:
            return cls(text, bytes=_native.parse_limit(text))
        except ValueError as error:
            raise ValueError(f"{usage}. {str(error).removeprefix('limit=')}.") from None

    def _allowed(self, before: int) -> Fraction:
        return self.bytes + before * self.percent / 100

    def exceeded_on(self, old: Saved, new: Saved) -> list[str]:
        """Where the peak grew by more. It raises rather than pass what it cannot check."""
        exceeded, unknown = [], []
        if old.parts is not None and new.parts is not None:
            job = sum(old.parts.values())
            if sum(new.parts.values()) - job > max(self._allowed(job), job * JOB_NOISE):
                exceeded.append("the job as a whole")
        for device in devices_of(old, new):
            before, after = old.peak_on(device), new.peak_on(device)
            if before is None or after is None:
                unknown.append(f"{(old if before is None else new).file} has no peak for {device}")
            elif after - before > self._allowed(before):
                exceeded.append(device)
        if unknown and not exceeded:
            raise ValueError(
                f"--fail-over cannot be checked, since {unknown[0]}. "
                "Write the report with torcharena run --json, or from arena(profile=True)."
            )
        return exceeded
