"""Copies a sweep's runs to Weights & Biases. W&B's own environment variables say where they go."""

import os
import uuid
from functools import partial
from pathlib import Path

import wandb

from ablate.digests import short_hash
from ablate.records.manifest import label_in
from ablate.records.run_folder import RESULTS
from ablate.tracking.copier import serve
from ablate.tracking.streams import StreamTracker
from ablate.tracking.tracker import Row, Run

DESTINATION_VARIABLES = ("WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_PROJECT", "WANDB_MODE")
MAX_NAME_LENGTH = 128


class WandbRun:
    def __init__(self, run: Run, sweep: str, folder: Path) -> None:
        # W&B would otherwise record this copying process's output, code, packages and load as if they were the run's.
        settings = wandb.Settings(
            console="off",
            silent=True,
            save_code=False,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
            finish_timeout=60,
            finish_timeout_raises=True,
        )
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or sweep,
            group=label_in(run.variant.arm, run.variant.cell)[:MAX_NAME_LENGTH],
            name=run.label[:MAX_NAME_LENGTH],
            id=uuid.uuid4().hex[:16],  # Otherwise WANDB_RUN_ID, if it is set, would merge all the runs.
            config=run.parameters | run.context | {"sweep": sweep, "ablate.attempt": run.provenance["attempt"]},
            dir=folder,
            reinit="create_new",
            settings=settings,
        )

    def write(self, rows: list[Row]) -> None:
        for row in rows:
            self._run.log(row["metrics"] | {"_timestamp": row["time"]}, step=row["step"], commit=True)

    def close(self, status: str, reason: str) -> None:
        self._run.summary.update({"ablate.status": status, "ablate.reason": reason})
        self._run.finish(exit_code=int(status not in RESULTS))


class WandbTracker(StreamTracker):
    name = "wandb"

    def folder_of(self, run: Run) -> Path:
        destination = [os.environ.get(variable) for variable in DESTINATION_VARIABLES]
        return self.out / self.sweep / self.name / ".receipts" / short_hash([run.id, run.label, destination])

    def open_stream(self, run: Run) -> WandbRun:
        return WandbRun(run, self.sweep, self.out / self.sweep)  # W&B adds `wandb/` to the path.

    def close(self) -> None:
        super().close()
        wandb.teardown()


main = partial(serve, WandbTracker)
