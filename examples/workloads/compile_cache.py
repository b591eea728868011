"""Runs torch.compile with its cache here: it writes C++, compiles it and loads the library."""

import os
from pathlib import Path

import torch


def activation(x: torch.Tensor) -> torch.Tensor:
    return torch.sin(x) * torch.sigmoid(x) + 1


if __name__ == "__main__":
    cache = Path("inductor").absolute()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    x = torch.randn(1000)
    torch.testing.assert_close(torch.compile(activation)(x), activation(x))
    assert list(cache.rglob("*.so"))
