"""The outcome of a validation."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from normonnx.execute.compare import Check, Status
from normonnx.files import NO_SOURCES, PathLike, Sources


@dataclass
class Verdict:
    """The checks of one runtime, or those against the original."""

    name: str
    norms: list[Check] = field(default_factory=list)
    outputs: list[Check] = field(default_factory=list)
    #: Why the runtime could not load or run the model.
    error: str = ""
    #: False if the outputs differ, and their excuse may hide a fault.
    is_conclusive: bool = True

    @property
    def checks(self) -> list[Check]:
        return [*self.norms, *self.outputs]

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.failed]

    @property
    def status(self) -> Status:
        if self.failures:
            return Status.FAILED
        if self.error:
            return Status.CANNOT_RUN
        compared = any(check.status is Status.PASSED for check in self.checks)
        return Status.PASSED if compared and self.is_conclusive else Status.NOT_COMPARABLE


@dataclass
class ValidationReport:
    model: str
    #: The labels of the feeds that were used.
    inputs: list[str]
    verdicts: list[Verdict]
    warnings: list[str]
    #: The files that were read, which `save_html` does not overwrite.
    sources: Sources = field(default=NO_SOURCES, repr=False)

    @property
    def status(self) -> Status:
        found = {verdict.status for verdict in self.verdicts}
        worst_first = Status.FAILED, Status.CANNOT_RUN, Status.NOT_COMPARABLE
        return next((status for status in worst_first if status in found), Status.PASSED)

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

    @property
    def failures(self) -> list[Check]:
        return [check for verdict in self.verdicts for check in verdict.failures]

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. An infinite error is None."""
        verdicts = [
            {
                "name": verdict.name,
                "status": verdict.status.value,
                "error": verdict.error,
                "norms": list(map(_plain, verdict.norms)),
                "outputs": list(map(_plain, verdict.outputs)),
            }
            for verdict in self.verdicts
        ]
        return {
            "model": self.model,
            "status": self.status.value,
            "passed": self.passed,
            "inputs": self.inputs,
            "warnings": self.warnings,
            "verdicts": verdicts,
        }

    def save_html(self, path: PathLike) -> None:
        """One self-contained page, with a chart of error by layer for each runtime."""
        from normonnx.validation.page import save_page

        save_page(self, path)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = []
        for verdict in self.verdicts:
            lines.append(f"{verdict.name}: {verdict.status}")
            notes = [str(check) for check in verdict.checks if check.status is not Status.PASSED]
            lines += [f"  {note}" for note in (verdict.error, *notes) if note]
        return "\n".join([*lines, *(f"warning: {warning}" for warning in self.warnings)])


def _plain(check: Check) -> dict[str, Any]:
    fields = asdict(check) | {"status": check.status.value}
    fields["passes_at"] = check.passes_at if check.failed else None
    return {key: None if value == math.inf else value for key, value in fields.items()}
