"""Unpacks Fashion-MNIST into one PNG file per image, in a folder per class."""

import argparse
import gzip
from pathlib import Path

from PIL import Image

SIDE = 28
IMAGES_HEADER_BYTES = 16
LABELS_HEADER_BYTES = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=60_000)
    parser.add_argument(
        "--source",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="the folder of train-*-ubyte.gz (default: that of Debian's dataset-fashion-mnist)",
    )
    arguments = parser.parse_args()

    with gzip.open(arguments.source / "train-labels-idx1-ubyte.gz") as file:
        labels = file.read()[LABELS_HEADER_BYTES:][: arguments.count]
    for label in set(labels):
        (arguments.folder / str(label)).mkdir(parents=True, exist_ok=True)
    with gzip.open(arguments.source / "train-images-idx3-ubyte.gz") as file:
        file.read(IMAGES_HEADER_BYTES)
        for number, label in enumerate(labels):
            image = Image.frombytes("L", (SIDE, SIDE), file.read(SIDE * SIDE))
            image.save(arguments.folder / str(label) / f"{number:05}.png")


if __name__ == "__main__":
    main()
