"""Fits a model with distributed checkpoints in FOLDER, and resumes from the last whole one.

Plain PyTorch, for an elastic torchrun: the number of ranks may change at each restart.
"""

import shutil
import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import checkpoint

STEPS = 60
STEPS_PER_SAVE = 10
WIDTH = 512


def last_whole(folder: Path) -> int:
    """PyTorch writes `.metadata` when every rank has saved its part."""
    return max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)


def main() -> None:
    folder = Path(sys.argv[1])
    distributed.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6)))
    state = layers.state_dict()
    if first := last_whole(folder):
        checkpoint.load(state, checkpoint_id=folder / str(first))
    print(f"rank {rank} of {ranks} starts after step {first}", flush=True)

    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(first + 1, STEPS + 1):
        torch.manual_seed(step * ranks + rank)
        batch = torch.randn(16, WIDTH)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch.flip(1)).backward()
        optimizer.step()
        if step % STEPS_PER_SAVE == 0:
            if rank == 0 and (folder / str(step)).exists():
                shutil.rmtree(folder / str(step))  # A save that was cut short.
            distributed.barrier()
            checkpoint.save(state, checkpoint_id=folder / str(step))

    if rank == 0:
        (folder / "done").write_text(f"{STEPS} steps\n")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
