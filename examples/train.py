"""Trains a classifier on FOLDER/data and saves a checkpoint per epoch in FOLDER/ckpt.

Plain PyTorch that knows nothing of Mayfly. It is seeded, so on one machine the same images give
the same weights wherever they are stored.
"""

import argparse
import hashlib
import time
from pathlib import Path

import torch
from torch import nn
from torchvision import datasets, transforms


def save_checkpoint(state: dict[str, object], path: Path) -> None:
    """Writes under another name first, so that a reader never finds half a checkpoint."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    torch.save(state, partial)
    partial.replace(path)


def digest(model: nn.Module) -> str:
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    return hashlib.sha256(weights).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--start-method", choices=["fork", "spawn"], default="fork")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    to_tensor = transforms.Compose([transforms.Grayscale(), transforms.ToTensor()])
    images = datasets.ImageFolder(arguments.folder / "data", to_tensor)
    batches = torch.utils.data.DataLoader(
        images,
        batch_size=64,
        shuffle=True,
        num_workers=arguments.workers,
        multiprocessing_context=arguments.start_method,
        persistent_workers=True,
    )
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters())

    for epoch in range(1, arguments.epochs + 1):
        started, correct = time.monotonic(), 0
        for pixels, labels in batches:
            scores = model(pixels)
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            correct += int((scores.argmax(1) == labels).sum())
        state = {"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        save_checkpoint(state, arguments.folder / "ckpt" / f"epoch-{epoch}.pt")
        seconds = time.monotonic() - started
        print(f"epoch {epoch}: {correct} of {len(images)} right, {seconds:.1f} s", flush=True)
    print(f"weights: {digest(model)}")


if __name__ == "__main__":
    main()
