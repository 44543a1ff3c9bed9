"""The interface that the local launcher and the Ray launcher share."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from ablate.planning.job import AnyJob


class Launcher(Protocol):
    def has_gpus(self) -> bool: ...

    def check(self, job: AnyJob) -> None:
        """Raise an `InputError` if `job` cannot run. Every job is checked before any is run."""

    def run(self, jobs: Sequence[AnyJob], deadline: float) -> Iterator[tuple[list[str], str | None]]:
        """Start the jobs in order, until `time.monotonic()` passes `deadline`.

        About twice per second, yield the ids of the running jobs, and the id of a job that just ended or None.
        """

    def cancel(self, run_id: str) -> None:
        """Stop this run, or prevent it from starting. Call this between two yields of `run`. The run stays pending."""

    def close(self) -> None:
        """Stop every run that is still in progress."""
