"""Save a run's state, and carry on from it.

No generator's state is stored, because every random stream is named by its seed and step. The schedule is a function of
the step too.
"""

import shutil
import warnings
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

import torch.distributed.checkpoint as dcp

from ablate.config import RunConfig
from ablate.records import files
from ablate.records.checkpoints import Checkpoints
from ablate.records.run_folder import RunFolder
from ablate.train.distributed import World
from ablate.train.protocols import Learner


@dataclass
class Position:
    """All that a run carries from step to step, apart from its tensors."""

    step: int = 0
    problems_drawn: int = 0
    tokens: int = 0
    sampler_agrees: bool = False
    """Whether, in the last step, its log-probabilities were the learner's but for rounding."""
    tricks: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpointer:
    config: RunConfig
    learner: Learner
    folder: RunFolder
    world: World
    checkpoints: Checkpoints | None
    """None where there is no folder that every rank can reach."""

    def save_if_due(self, position: Position) -> None:
        train = self.config.train
        periodic = train.checkpoint_every and position.step % train.checkpoint_every == 0
        if self.checkpoints is None or not (train.keep_optimizer if position.step == train.steps else periodic):
            return
        partial = self.checkpoints.partial
        with self.checkpoints.adding(position.step, train.keep_checkpoints) if self.world.leads else nullcontext():
            self.world.gather(None)
            # As safetensors, because the default format is a pickle.
            writer = dcp.HuggingFaceStorageWriter(str(partial / "tensors"), save_distributed=True)
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                dcp.save(self.learner.state(), storage_writer=writer)
            if self.world.leads:
                files.write_json(partial / "position.json", asdict(position))
                for record in (*self.folder.path.glob("*.jsonl"), *self.folder.path.glob("provenance.json")):
                    shutil.copyfile(record, partial / record.name)

    def restore(self, checkpoint: Path) -> Position:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            dcp.load(self.learner.state(), storage_reader=dcp.HuggingFaceStorageReader(str(checkpoint / "tensors")))
        if self.world.leads:
            self._restore_records(checkpoint)
        stored = files.read_json(checkpoint / "position.json") or {}
        return Position(**{each.name: stored[each.name] for each in fields(Position)})

    def _restore_records(self, checkpoint: Path) -> None:
        """A shorter run's checkpoint may end with an evaluation that this run would not have made."""
        scheduled = self.config.evaluation_steps()
        rows = {path.stem: files.read_lines(path) for path in checkpoint.glob("*.jsonl")}
        for row in rows["metrics"]:
            if row["step"] not in scheduled:
                evaluation = ("eval/", "validation/", "time/eval")
                row["metrics"] = {key: value for key, value in row["metrics"].items() if not key.startswith(evaluation)}
        kept_steps = {"evaluations": scheduled, "samples": [1, *scheduled], "responses": scheduled[-1:]}
        for stream, found in rows.items():
            kept = [row for row in found if stream not in kept_steps or row["step"] in kept_steps[stream]]
            files.append_lines(self.folder.path / f"{stream}.jsonl", kept)
