"""The ranks of one run. Every rank runs the same loop on the same batches, and only shares out the heavy work."""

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
PATIENCE = timedelta(hours=6)  # One rank may sample for much longer than another. A dead rank is noticed sooner.


@dataclass(frozen=True)
class Rendezvous:
    rank: int
    host: str
    port: int
    listener: int | None
    """Rank 0's listening socket. Left to itself, torch would listen on every interface."""


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    tensor_parallel: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. No rank goes on before all have come here."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor


def needs_process_group(config: RunConfig) -> bool:
    return config.train.sharded or config.rollout.engine == "vllm"


def join(config: RunConfig, place: Rendezvous) -> World:
    """Each rank sees one GPU at most, so its local rank is always 0."""
    size = config.train.ranks
    if ipaddress.ip_address(place.host).is_loopback:
        interface = "lo" if sys.platform == "linux" else "lo0"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.update(RANK=str(place.rank), LOCAL_RANK="0", WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR=place.host, MASTER_PORT=str(place.port))
    store = dist.TCPStore(place.host, place.port, size, place.rank == 0, PATIENCE, master_listen_fd=place.listener)
    backend = "cpu:gloo,cuda:nccl" if config.train.device == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=PATIENCE, world_size=size, rank=place.rank, store=store)
    return World(place.rank, size, config.rollout.tensor_parallel)
