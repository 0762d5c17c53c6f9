"""This process's place among the ranks of a run. With one rank, every exchange is the identity."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from transept.core.errors import UserError
from transept.core.runtime.machine import choose_devices

T = TypeVar("T")


def share_of(count: int, part: int, parts: int) -> slice:
    """Split `count` items into `parts` nearly equal slices, the longer ones first, and return one of them."""
    return slice(-(-count * part // parts), -(-count * (part + 1) // parts))


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # ranks on this machine
    control: Any = None  # a group on the CPU, so that agreeing on small things never waits for a GPU

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def reduce(self, values: Sequence[float], largest: bool = False) -> list[float]:
        """Each value's sum over the ranks, or its largest."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, self.control)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value, self.control)
        return values


def launched() -> bool:
    """Whether torchrun, or our own launcher, started this process as a rank."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


@contextmanager
def join_ranks(device_names: Sequence[str], rendezvous: str = "env://") -> Iterator[Ranks]:
    devices = choose_devices(device_names)
    size = int(os.environ["WORLD_SIZE"]) if launched() else 1
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if launched() else 0
    if devices[0].type == "cuda" and local_rank >= len(devices):
        remedy = "Lower --nproc-per-node."
        raise UserError(f"More ranks were started on this machine than its {len(devices)} GPUs. {remedy}")
    device = devices[local_rank % len(devices)]
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if size == 1:
            yield Ranks(device)
            return
        rank, patience = int(os.environ["RANK"]), timedelta(hours=2)  # one rank may prepare a corpus first
        backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"  # Windows has no NCCL
        dist.init_process_group(backend, rendezvous, patience, size, rank)
        control = dist.new_group(backend="gloo", timeout=patience)
        yield Ranks(device, rank, size, int(os.environ.get("LOCAL_WORLD_SIZE", size)), control)
        # Not after an error: shutting down in order would wait for ranks that may be gone.
        dist.barrier(control)
        dist.destroy_process_group()
