"""One rank of a job that meets through a file, and saves a sharded checkpoint: RANK RANKS.

Rank 0 renames the finished folder, and every rank then loads its neighbour's shard from it.
"""

import os
import sys
from datetime import timedelta

import torch
from torch import distributed
from torch.distributed import checkpoint


def shard(rank: int) -> torch.Tensor:
    return torch.randn(700, 700, generator=torch.Generator().manual_seed(rank))


def main(rank: int, ranks: int) -> None:
    store = distributed.FileStore("rendezvous", ranks)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=90)
    )
    checkpoint.save({f"shard-{rank}": shard(rank)}, checkpoint_id="partial")
    if rank == 0:
        os.rename("partial", "step-1")
    distributed.barrier()

    neighbour = (rank + 1) % ranks
    loaded = torch.zeros_like(shard(neighbour))
    checkpoint.load({f"shard-{neighbour}": loaded}, checkpoint_id="step-1")
    assert torch.equal(loaded, shard(neighbour))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
