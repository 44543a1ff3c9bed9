"""A sweep's findings as polars DataFrames, and as a summary that displays itself."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from ablate.analysis.findings import Findings
from ablate.analysis.mechanisms import Mechanism
from ablate.analysis.verdicts import Comparison, Interaction, MainEffect
from ablate.records.manifest import Record, Trap, cell_label
from ablate.summary import Summary, summarise


class Result:
    """What `run`, `load` and `compare` return. Each DataFrame has the `cell`'s label, and a column per `across` key."""

    def __init__(self, findings: Findings, report: Path) -> None:
        self._findings = findings
        self.report = report
        """The path of report.html."""

    def __repr__(self) -> str:
        return self._summary().as_text()

    def _repr_html_(self) -> str:
        return self._summary().as_html()

    def _summary(self) -> Summary:
        return summarise(self._findings, self.report if self.report.is_file() else None)

    @cached_property
    def comparisons(self) -> pl.DataFrame:
        """One row for each comparison of an arm with its baseline, in each cell."""
        rows = [
            comparison.model_dump(mode="json") | {"differences": list(map(str, comparison.differences))}
            for comparison in self._findings.comparisons
        ]
        return _frame(rows) if rows else pl.DataFrame(schema=list(Comparison.model_fields))

    @cached_property
    def main_effects(self) -> pl.DataFrame:
        """One row for each factor of a factorial design in each cell."""
        return _records(self._findings.main_effects, MainEffect)

    @cached_property
    def interactions(self) -> pl.DataFrame:
        """One row for each test of whether an effect depends on another factor or on a key under `across`."""
        return _records(self._findings.interactions, Interaction)

    @cached_property
    def mechanisms(self) -> pl.DataFrame:
        """One row for each test of an arm's effect on another metric, such as the entropy."""
        return _records(self._findings.mechanisms, Mechanism)

    @cached_property
    def runs(self) -> pl.DataFrame:
        """One row for each run."""
        return _frame(self._findings.summary()["runs"]).cast({"initial": pl.Float64, "score": pl.Float64})

    @cached_property
    def curves(self) -> pl.DataFrame:
        """One row for each value that a run recorded. Missing evaluations are not filled in."""
        points = [
            (run.id, step, metric, float(value))
            for run in {run.id: run for run in self._findings.runs}.values()
            for metric in run.metrics.columns
            for step, value in run.metrics.series(metric).items()
        ]
        schema = {"id": pl.String, "step": pl.Int64, "metric": pl.String, "value": pl.Float64}
        labels = self.runs.drop("status", "reason", "initial", "score")
        return labels.join(pl.DataFrame(points, schema, orient="row"), on="id", maintain_order="left_right")

    @cached_property
    def traps(self) -> pl.DataFrame:
        """One row for each trap."""
        return _records(self._findings.traps, Trap)


def _records(records: Sequence[Record], record_type: type[Record]) -> pl.DataFrame:
    rows = [record.model_dump() for record in records]
    return _frame(rows) if rows else pl.DataFrame(schema=dict.fromkeys(record_type.model_fields, pl.String))


def _frame(rows: list[dict[str, Any]]) -> pl.DataFrame:
    flat = [{**row["cell"], **row, "cell": cell_label(row["cell"])} for row in rows]
    return pl.DataFrame(flat, infer_schema_length=None, strict=False)
