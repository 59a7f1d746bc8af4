"""What `optimize` found, and what it did about each thing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from normonnx.choices import Kind, Target
from normonnx.graph.nodes import Node
from normonnx.recognize.match import Match, label_of

#: The kinds of entry that are not norms.
AFFINE, HARD_SWISH, NEAR_MISS = "affine", "hard-swish", "near-miss"


class Action(StrEnum):
    FOLDED = "folded"
    FUSED = "fused"
    LOWERED = "lowered"
    #: It already has the form that the target asks for.
    KEPT = "kept"
    #: It could not be rewritten.
    LEFT = "left"


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    #: The op types of its nodes in the original model.
    spelling: tuple[str, ...]
    action: Action
    #: What it became, or why it was left.
    detail: str
    #: The If, Loop and Scan nodes that enclose it.
    scope: str = ""
    axes: tuple[int, ...] | None = None
    epsilon: float | None = None
    groups: int | None = None
    activation: str | None = None
    warnings: tuple[str, ...] = ()

    @classmethod
    def of_nodes(
        cls, kind: str, nodes: Sequence[Node], action: Action, detail: str, **facts: Any
    ) -> Entry:
        spelling = tuple(node.op for node in nodes)
        return cls(kind, label_of(nodes), spelling, action, detail, nodes[-1].scope.path, **facts)

    @classmethod
    def of_match(cls, match: Match, action: Action, detail: str) -> Entry:
        norm = match.norm
        has_epsilon = norm.kind not in (Kind.WEIGHT, Kind.MEAN_ONLY)
        return cls.of_nodes(
            str(norm.kind),
            match.nodes,
            action,
            detail,
            axes=tuple(norm.axes),
            epsilon=float(f"{norm.epsilon:.7g}") if has_epsilon else None,
            groups=norm.groups if norm.kind is Kind.GROUP else None,
            activation=norm.activation and str(norm.activation),
            warnings=match.warnings,
        )


@dataclass
class Report:
    target: Target
    entries: list[Entry] = field(default_factory=list)
    nodes_before: int = 0
    nodes_after: int = 0
    #: The result of comparing the whole model, if inputs were given.
    comparison: str | None = None

    def count(self, action: str | None = None, kind: str | None = None) -> int:
        return sum(action in (None, e.action) and kind in (None, e.kind) for e in self.entries)

    def summary(self) -> dict[tuple[str, Action, str], int]:
        """How many entries share each kind, action and detail."""
        return Counter((entry.kind, entry.action, entry.detail) for entry in self.entries)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [f"{n} {kind} {action}: {why}" for (kind, action, why), n in self.summary().items()]
        lines.append(f"{self.nodes_before} nodes before, {self.nodes_after} after")
        return "\n".join([*lines, *filter(None, [self.comparison])])
