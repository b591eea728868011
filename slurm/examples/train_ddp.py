"""Trains a classifier on FOLDER/data with one process per rank, and saves FOLDER/ckpt/last.pt.

Plain PyTorch DistributedDataParallel, for torchrun. FOLDER/data holds a folder of images per class,
as examples/make_images.py writes them.
"""

import sys
from pathlib import Path

import numpy
import torch
from PIL import Image
from torch import distributed, nn

EPOCHS = 2
BATCH = 32


def load(paths: list[Path]) -> tuple[torch.Tensor, torch.Tensor]:
    pixels = numpy.stack([numpy.asarray(Image.open(path)) for path in paths])
    return torch.from_numpy(pixels) / 255, torch.tensor([int(path.parent.name) for path in paths])


def main() -> None:
    folder = Path(sys.argv[1])
    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    paths = sorted(folder.glob("data/*/*.png"), key=lambda path: path.name)
    share = paths[rank::ranks][: len(paths) // ranks]

    torch.manual_seed(0)
    layers = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    checkpoint = folder / "ckpt/last.pt"
    checkpoint.parent.mkdir(exist_ok=True)
    for epoch in range(1, EPOCHS + 1):
        for first in range(0, len(share), BATCH):
            pixels, labels = load(share[first : first + BATCH])
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels), labels).backward()
            optimizer.step()
        if rank == 0:
            torch.save({"epoch": epoch, "model": layers.state_dict()}, folder / "partial.pt")
            (folder / "partial.pt").replace(checkpoint)

    # Every node can read at once what the first has saved.
    distributed.barrier()
    saved = torch.load(checkpoint)["model"]
    assert all(torch.equal(saved[name], value) for name, value in layers.state_dict().items())
    print(f"rank {rank} of {ranks} trained on {len(share)} images and read the checkpoint")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
