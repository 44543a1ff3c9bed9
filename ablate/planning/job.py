"""One planned run, with everything that a worker needs to execute it."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from pydantic import Field

from ablate.config import RunConfig
from ablate.records import files
from ablate.records.checkpoints import Checkpoints
from ablate.records.code_aliases import CodeAlias
from ablate.records.run_folder import RunFolder
from ablate.spec.model_source import ModelSource
from ablate.values import Value


class Rescoring(Value):
    """Makes a job score the stored run `source` again, instead of training."""

    source: str
    attempt: str
    regrade: bool
    trained_on: list[int]
    """The keys of evaluation problems that some run of the sweep was trained on."""


class Job(Value):
    run_id: str
    seed: int
    config: RunConfig
    model: ModelSource
    code_aliases: list[CodeAlias] = Field(default=[])
    out: str = ""
    rerun: bool = False
    rescoring: Rescoring | None = None
    copies: dict[str, str] | None = None
    """On a machine that does not share the user's disk, maps each data file's path to its local copy."""

    @property
    def needs_weights(self) -> bool:
        return not (self.rescoring and self.rescoring.regrade)

    def folder(self) -> RunFolder:
        return RunFolder(Path(self.out), self.run_id)

    def checkpoints(self, run_id: str) -> Checkpoints | None:
        if shared := self.config.train.checkpoint_dir:
            return Checkpoints(Path(shared) / run_id)
        return Checkpoints(RunFolder(Path(self.out), run_id).final_weights.parent) if self.copies is None else None

    def claim_checkpoints(self) -> AbstractContextManager[None]:
        """Lock the run's folder in `train.checkpoint_dir`, which commands with a different `--out` may also use."""
        if not (shared := self.config.train.checkpoint_dir):
            return nullcontext()
        (Path(shared) / self.run_id).mkdir(parents=True, exist_ok=True)
        return files.locked(Path(shared) / self.run_id / ".lock")

    def drop_checkpoints(self) -> None:
        """Delete the run's checkpoints. Call this only after its result is stored in `--out`."""
        train = self.config.train
        in_use = train.checkpoint_dir and files.is_locked(Path(train.checkpoint_dir) / self.run_id / ".lock")
        if not in_use and not train.keep_optimizer and (checkpoints := self.checkpoints(self.run_id)):
            checkpoints.prune(0)
