"""The ranks of one run. Every rank runs the same loop on the same batches, and only the heavy work is split."""

import ipaddress
import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ablate.config import RunConfig

T = TypeVar("T")
TIMEOUT = timedelta(hours=6)  # One rank may sample for much longer than another. A dead rank is detected sooner.


@dataclass(frozen=True)
class Rendezvous:
    rank: int
    host: str
    port: int
    listener: int | None
    """Rank 0's listening socket. By default, torch would listen on every network interface."""


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    tensor_parallel: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """All-gather `value`, so that every rank gets every rank's value. This also acts as a barrier."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor


def join(config: RunConfig, rendezvous: Rendezvous) -> World:
    """Join the run's process group. Each rank sees at most one GPU, so its local rank is always 0."""
    size = config.train.ranks
    if ipaddress.ip_address(rendezvous.host).is_loopback:
        interface = "lo" if sys.platform == "linux" else "lo0"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.update(RANK=str(rendezvous.rank), LOCAL_RANK="0", WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR=rendezvous.host, MASTER_PORT=str(rendezvous.port))
    store = dist.TCPStore(
        rendezvous.host, rendezvous.port, size, rendezvous.rank == 0, TIMEOUT, master_listen_fd=rendezvous.listener
    )
    backend = "cpu:gloo,cuda:nccl" if config.train.device == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=TIMEOUT, world_size=size, rank=rendezvous.rank, store=store)
    return World(rendezvous.rank, size, config.rollout.tensor_parallel)
