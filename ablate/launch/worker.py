"""One run: its ranks, each in a process of its own."""

import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from ablate import processes
from ablate.config import DataConfig
from ablate.launch.provenance import provenance
from ablate.planning.job import Job
from ablate.records import files
from ablate.records.checkpoints import step_of
from ablate.records.environment import environment_changes
from ablate.records.run_folder import RESULTS, FollowerFolder, Outcome, RunFolder
from ablate.run_ids import ingredients
from ablate.spec import model_source
from ablate.tasks.dataset import load_dataset
from ablate.train import distributed
from ablate.train.distributed import Rendezvous, World
from ablate.train.rescoring import rescore
from ablate.train.run import train


def work(job: Job, gpus: list[str]) -> None:
    """Make the run on this machine. If one rank fails, the others are ended."""
    folder = job.folder()
    with folder.claim(), socket.create_server(("127.0.0.1", 0)) as listener:
        if not job.rerun and folder.outcome().status in RESULTS:
            return  # Another command made this run while we waited for it.
        folder.reopen()
        ranks = {}
        for rank in range(job.config.train.ranks):
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus[rank] if gpus else ""
            place = Rendezvous(rank, "127.0.0.1", listener.getsockname()[1], listener.fileno() if rank == 0 else None)
            ranks[processes.fork(partial(work_as, job, place))] = rank
        while ranks:
            pid, status = os.wait()
            rank, exit_code = ranks.pop(pid), os.waitstatus_to_exitcode(status)
            if exit_code:
                for other in ranks:
                    os.kill(other, signal.SIGKILL)
                    os.waitpid(other, 0)
                ranks.clear()
                # A rank that was killed is the cause, whatever the others made of its silence.
                if folder.outcome().status == "pending" or (exit_code < 0 and folder.outcome().status == "failed"):
                    folder.end(Outcome("failed", f"Rank {rank} {processes.ending(exit_code)}."))
        if folder.outcome().status in RESULTS:
            job.drop_checkpoints()


def work_as(job: Job, place: Rendezvous) -> None:
    """Be one rank of a run whose folder has been reopened."""
    folder = job.folder()
    with folder.log.open("a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    try:
        world = distributed.join(job.config, place) if distributed.needs_process_group(job.config) else World()
        with job.claim_checkpoints() if world.leads else nullcontext():
            outcome = _run(job, folder if world.leads else FollowerFolder(Path(job.out), job.run_id), world)
        world.gather(None)
        if world.leads:
            folder.end(outcome)
    except BaseException as error:  # A checkpoint's errors are not `Exception`s.
        if folder.outcome().status == "pending":  # The first to fail has the cause.
            folder.end(Outcome("failed", traceback.format_exception_only(error)[-1].strip().rpartition("\n")[2]))
        raise
    finally:
        sys.stdout.flush()


def _run(job: Job, folder: RunFolder, world: World) -> Outcome:
    config, model = job.config, model_source.fetch(job.model, weights=job.needs_weights)
    dataset = load_dataset(config.model_copy(update={"data": _reachable(config.data, job.copies or {})}))
    decided_by = ingredients.of_run(config, model.fingerprint, dataset, job.code_aliases)
    if job.rescoring:
        decided_by["rescoring"] = job.rescoring.model_dump()
    if ingredients.run_id(decided_by, job.seed) != job.run_id:
        raise RuntimeError(
            "the model, the data, or a trick's or reward's code changed after the sweep started. Run it again."
        )
    start = world.gather(_begin(job, folder, decided_by) if world.leads else None)[0]
    model_folder = Path(model.folder)
    if job.rescoring:
        source, asked = RunFolder(Path(job.out), job.rescoring.source), job.rescoring
        rescore(
            config,
            job.seed,
            model_folder,
            dataset.without(asked.trained_on),
            source,
            folder,
            world,
            regrade=asked.regrade,
        )
        return source.outcome()
    return train(config, job.seed, model_folder, dataset, folder, world, job.checkpoints(job.run_id), start)


def _begin(job: Job, folder: RunFolder, decided_by: dict[str, Any]) -> Path | None:
    """Prepare the folder, and return the checkpoint to carry on from, if there is one."""
    config, start = job.config, None
    if job.rerun and (own := job.checkpoints(job.run_id)):
        own.prune(0)
    if not job.rerun:
        start = max(_usable_checkpoints(job, decided_by), key=step_of, default=None)
    facts = provenance(torch.cuda.get_device_name() if config.train.device == "cuda" else None, config.rollout.engine)
    last = None if job.rerun else folder.read("provenance")
    if last and config.is_bit_exact() and not environment_changes(last, facts):
        # The steps that are made again will have the same numbers, so MLflow's copy of them stays true.
        facts |= {"attempt": last["attempt"], "started": last["started"]}
    print(f"Starting from {start or 'step 0'}.", flush=True)
    if start:
        earlier = files.read_json(start / "provenance.json") or {}
        facts |= {"resumed_at": step_of(start), "earlier": [*earlier.pop("earlier", []), earlier]}
    folder.clear()
    folder.write("provenance", facts)
    record = job.model_dump(mode="json", include={"seed", "config", "code_aliases"})
    folder.write("config", {"id": job.run_id, **record, "hashed": decided_by})
    return start


def _usable_checkpoints(job: Job, decided_by: dict[str, Any]) -> Iterator[Path]:
    """The run's own, and each shorter run's of its last step. That run may delete its others at any moment."""
    if own := job.checkpoints(job.run_id):
        yield from own.complete()
    for steps, run_id in ingredients.shorter_runs(job.config, decided_by, job.seed):
        if shorter := job.checkpoints(run_id):
            yield from (each for each in shorter.complete() if step_of(each) == steps)


def _reachable(data: DataConfig, copies: dict[str, str]) -> DataConfig:
    content = data.model_dump()
    for source in filter(None, (content["train"], content["validation"], *content["eval"])):
        path = source["path"]
        source["path"] = [copies.get(each, each) for each in path] if isinstance(path, list) else copies.get(path, path)
    return DataConfig.model_validate(content)


def main() -> None:
    """One rank on a cluster's node."""
    processes.die_with_parent()
    transformers.logging.disable_progress_bar()
    order = json.loads(sys.stdin.readline())
    try:
        work_as(Job.model_validate(order["job"]), Rendezvous(**order["place"]))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # A process group that is torn down in the usual way can hang.
