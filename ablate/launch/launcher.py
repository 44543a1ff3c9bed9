"""The interface that the local launcher and the Ray launcher share."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from ablate.planning.job import Job


class Launcher(Protocol):
    def has_gpus(self) -> bool: ...

    def check(self, job: Job) -> None:
        """Raise an `InputError` if `job` cannot run. Every job is checked before any is run."""

    def run(self, jobs: Sequence[Job], deadline: float) -> Iterator[tuple[list[str], str | None]]:
        """Start the jobs in order, until `time.monotonic()` passes `deadline`.

        About twice a second, yield the ids that are running and one that has just ended.
        """

    def cancel(self, run_id: str) -> None:
        """Between two yields of `run`: end this run, or never start it. It stays pending."""

    def close(self) -> None:
        """End every run that is still going."""
