"""Reads the log of a user's program, while it runs and when it has ended."""

import glob
import time
from collections import defaultdict
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

from ablate import processes
from ablate.config.command import OUT, filled
from ablate.errors import InputError, unknown
from ablate.planning.commands import CommandJob
from ablate.records import files
from ablate.records.run_folder import RESULTS, Outcome, RunFolder
from ablate.trainer_logs import Log, in_our_names, likely_scores, read_logs
from ablate.trainer_logs.log import LOG_FACTS
from ablate.trainer_logs.names import discards_responses, non_finite_ends

MIN_SECONDS_BETWEEN_READS = 2
READING_SHARE = 0.02  # A long log is read less often, so that reading takes at most this share of the time.
TAIL_LINES, TAIL_WIDTH = 12, 300


class ProgramLog:
    def __init__(self, job: CommandJob) -> None:
        self._job, self._folder = job, job.folder()
        self._next_read = time.monotonic() + MIN_SECONDS_BETWEEN_READS
        self._stored: Log | None = None
        self._times: dict[int, float] = defaultdict(time.time)

    def follow(self, *, now: bool = False) -> None:
        """Store the metrics so far, if that is due. The log may not exist yet, or be half-written."""
        if (start := time.monotonic()) >= self._next_read or now:
            with suppress(InputError):
                self._store(self._read())
            self._next_read = start + max(MIN_SECONDS_BETWEEN_READS, (time.monotonic() - start) / READING_SHARE)

    def outcome(self) -> Outcome:
        """Store the metrics of a program that has exited. Raises an `InputError` if it failed, or gave no score."""
        metric = self._job.metric
        if exit_code := self._facts()["exit"]:
            self.follow(now=True)
            ending = f"The program {processes.describe_exit(exit_code)}"
            # To retry a run that blew up and then crashed until it happens not to would flatter its arm.
            if (log := self._stored) and _scores(log, metric) and any(non_finite_ends(log.ends_non_finite, metric)):
                return Outcome("diverged", f"{ending}, after its score or gradient had become NaN or infinite.")
            raise InputError(f"{ending}.")
        self.note(read_with=[metric, self._job.config.logs])
        try:
            self._store(log := self._read())
        except InputError as error:
            raise InputError(f"No metrics were found: {error} {self._advice()}") from None
        scores, (score_blew_up, _) = _scores(log, metric), non_finite_ends(log.ends_non_finite, metric)
        if scores and score_blew_up:
            return Outcome("diverged", f"The last value of {metric} is NaN or infinite.")
        if any(scores):  # Step 0 is before training.
            return Outcome("finished")
        if scores or score_blew_up:
            raise InputError(f"The program logged no finite value of {metric} after step 0.")
        names = dict.fromkeys([*get_close_matches(metric, log.series, 1), *likely_scores(log.series)]) or log.series
        raise InputError(f"The program did not log {metric}. It logged {', '.join(islice(names, 8))}. {self._advice()}")

    def was_misread(self) -> bool:
        """Whether the last attempt failed only for its `metric` or `logs`, which the user has changed since."""
        if self._folder.is_superseded() or self._folder.outcome().status != "failed":
            return False
        return self._facts().get("read_with") not in (None, [self._job.metric, self._job.config.logs])

    def note(self, **facts: Any) -> None:
        self._folder.write("trainer", self._facts() | facts)

    def _facts(self) -> dict[str, Any]:
        return self._folder.read("trainer") or {}

    def _read(self) -> Log:
        paths = [str(self._folder.log)]
        if pattern := self._job.config.logs:
            path, escaped = self._job.filled(pattern), Path(glob.escape(str(self._folder.output)))
            paths = glob.glob(filled(pattern, self._job.seed, escaped), recursive=True) or [path]  # noqa: PTH207
        logs = [log for path in paths for log in read_logs(path)]
        if len(logs) > 1:
            raise InputError(f"command.logs matches {len(logs)} logs. Name one file, or the folder that holds them.")
        return logs[0]

    def _advice(self) -> str:
        fix = "Correct `metric` or command.logs"
        with suppress(InputError):
            if self._job.metric in read_logs(self._folder.output)[0].series:
                fix = f'Set command.logs to "{OUT}"'
        return f"{fix} and run again, which repeats no training."

    def _store(self, log: Log) -> None:
        """The file is written whole, because a trainer that resumes replaces steps that it had logged."""
        if log == self._stored:
            return
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for name, series in sorted((in_our_names(log) | log.series).items()):
            for step, value in series.items():
                by_step[step][name] = value
        rows = ({"step": step, "time": self._times[step], "metrics": by_step[step]} for step in sorted(by_step))
        files.write_atomically(self._folder.path / "metrics.jsonl", "".join(map(files.encode, rows)))
        facts = {fact: getattr(log, fact) for fact in LOG_FACTS} | {"ends_non_finite": sorted(log.ends_non_finite)}
        self.note(**facts, discards_responses=discards_responses(log))
        self._stored = log


def _scores(log: Log, metric: str) -> dict[int, float]:
    return (in_our_names(log) | log.series).get(metric, {})


def check_stored_log(job: CommandJob, folder: RunFolder) -> None:
    """`metric` and `logs` are not in a run's id, so a cached run may have been read with others."""
    if folder.outcome().status not in RESULTS or not (record := folder.read("config")):
        return
    if (logs := record["config"]["command"]["logs"]) != job.config.logs:
        raise InputError(
            f"run {job.run_id} is cached, and was read from {logs or 'what it printed'}. Runs that are read from "
            "different logs may not be comparable. Restore command.logs, or use --rerun."
        )
    if not any(job.metric in row["metrics"] for row in files.read_lines_backwards(folder.path / "metrics.jsonl")):
        names = {name for row in folder.rows("metrics") for name in row["metrics"]}
        raise InputError(f"in the cached run {job.run_id}, {unknown('metric', job.metric, names)}")


def log_tail(path: Path) -> str:
    with path.open("rb") as file:
        lines = (line.decode(errors="replace").rstrip() for line in files.lines_backwards(file))
        lines = (line for line in lines if not line.startswith("format_version: "))
        return "\n".join(f"  {line:.{TAIL_WIDTH}}" for line in reversed(list(islice(filter(None, lines), TAIL_LINES))))
