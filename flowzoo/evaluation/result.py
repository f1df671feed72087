"""The result type of every evaluator."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class EvaluationResult:
    """The metrics of one model or sample set.

    Attributes:
        scores: Metric values by key.
        protocol: The settings that the values depend on. Only results with equal protocols are comparable.
        pairs: The samples nearest to the training set, each with its nearest training example.
        real_scores: The same metrics with real data in place of the samples, if the evaluator computes them.
        findings: Further JSON values for the `--json` row, such as a table's `leaks`.
        samples: The evaluated samples, if the evaluator's report plots them.
    """

    scores: dict[str, float]
    protocol: dict[str, Any] = field(default_factory=dict)
    pairs: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    real_scores: dict[str, float] | None = None
    findings: dict[str, Any] = field(default_factory=dict)
    samples: np.ndarray | None = None

    def to_row(self, source: str) -> dict[str, Any]:
        """Return the `flowzoo eval --json` row of the source named `source`."""
        real = {} if self.real_scores is None else {"real": self.real_scores}
        return {"source": source, **self.scores, **self.findings, **real, "protocol": self.protocol}

    def to_metadata(self) -> dict[str, Any]:
        """Return the entries that a stored model records."""
        real = {} if self.real_scores is None else {"real_scores": self.real_scores}
        return {"scores": self.scores, **real, "protocol": self.protocol or None}

    def merge_result(self, other: "EvaluationResult") -> "EvaluationResult":
        """Return this result with the scores, protocol and pairs of `other` added."""
        scores, protocol = self.scores | other.scores, self.protocol | other.protocol
        return replace(self, scores=scores, protocol=protocol, pairs=self.pairs + other.pairs)
