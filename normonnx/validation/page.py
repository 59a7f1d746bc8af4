"""A report as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined

from normonnx.files import PathLike, atomic_output

if TYPE_CHECKING:
    from normonnx.validation.report import ValidationReport


@dataclass(frozen=True)
class Scale:
    """A logarithmic axis, as powers of ten. All charts share one, so that they can be compared."""

    lowest: int
    highest: int

    @property
    def powers(self) -> range:
        return range(self.highest, self.lowest - 1, -math.ceil((self.highest - self.lowest) / 10))

    def depth(self, value: float) -> float:
        """From 0 at the top to 1 at the bottom. Zero and infinity lie on the edges."""
        power = math.log10(value) if value else self.lowest
        return min(max((self.highest - power) / (self.highest - self.lowest), 0), 1)


def save_page(report: ValidationReport, path: PathLike) -> None:
    checks = [check for verdict in report.verdicts for check in verdict.checks]
    values = (value for check in checks for value in (check.error, check.tolerance))
    powers = [math.log10(value) for value in values if value and value < math.inf]
    scale = Scale(math.floor(min([-8, *powers])), math.ceil(max([0, *powers])))
    templates = Environment(
        loader=PackageLoader("normonnx.validation", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(report=report, scale=scale)
    with atomic_output(path, report.sources) as file:
        file.write(page.encode(errors="replace"))
