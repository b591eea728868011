"""Saves, replaces and maps checkpoints with torch.save and safetensors, and logs to TensorBoard."""

import os

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter


def torch_save() -> None:
    first, second = torch.randn(2, 1024, 1024)
    torch.save(first.clone(), "model.pt")
    mapped = torch.load("model.pt", mmap=True)

    with open("model.partial", "wb") as file:
        torch.save(second.clone(), file)
        file.flush()
        os.fsync(file.fileno())
    os.replace("model.partial", "model.pt")
    assert torch.equal(mapped, first), "a mapping outlives the replacement of its file"

    torch.load("model.pt", mmap=True).zero_()
    assert torch.equal(torch.load("model.pt"), second), "a private mapping leaves the file alone"


def safetensors() -> None:
    """Its Rust code renames the file with a `syscall` instruction of its own, not through libc."""
    os.mkdir("safetensors")
    path = "safetensors/model.safetensors"
    for weights in torch.randn(2, 1024, 768):
        save_file({"weights": weights.clone()}, path)
        assert torch.equal(load_file(path)["weights"], weights)
        with safe_open(path, "pt") as file:
            assert torch.equal(file.get_slice("weights")[500:510], weights[500:510])
    assert os.listdir("safetensors") == ["model.safetensors"]


def tensorboard() -> None:
    with SummaryWriter("events") as writer:
        for step in range(100):
            writer.add_scalar("loss", 100 - step, step)
        writer.flush()
        losses = [event.value for event in EventAccumulator("events").Reload().Scalars("loss")]
        assert losses == list(range(100, 0, -1)), "the log is readable while it is open"


if __name__ == "__main__":
    torch_save()
    safetensors()
    tensorboard()
