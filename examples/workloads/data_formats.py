"""Stores one data set as NumPy, Parquet, HDF5, LMDB and webdataset: `write`, then `check`.

Run the two on different nodes.
"""

import subprocess
import sys

import h5py
import lmdb
import numpy as np
import pyarrow as pa
import webdataset
from pyarrow import parquet

SAMPLES = np.random.default_rng(0).integers(0, 256, (1000, 3072), dtype=np.uint8)
RECORDS = {f"{number:04}": sample.tobytes() for number, sample in enumerate(SAMPLES)}


def write() -> None:
    mapped = np.lib.format.open_memmap("samples.npy", "w+", SAMPLES.dtype, SAMPLES.shape)
    mapped[:] = SAMPLES
    mapped.flush()

    parts = [number % 4 for number in range(len(RECORDS))]
    table = pa.table({"key": list(RECORDS), "value": list(RECORDS.values()), "part": parts})
    parquet.write_to_dataset(table, "parquet", partition_cols=["part"])

    with h5py.File("samples.h5", "w") as file:
        file.create_dataset("samples", data=SAMPLES, chunks=(50, 3072), compression="gzip")
        second_writer = [sys.executable, "-c", "import h5py; h5py.File('samples.h5', 'r+')"]
        assert b"lock" in subprocess.run(second_writer, capture_output=True).stderr

    with lmdb.open("lmdb", map_size=1 << 36) as database:
        records = list(RECORDS.items())
        for start in range(0, len(records), 100):
            with database.begin(write=True) as transaction:
                for key, value in records[start : start + 100]:
                    transaction.put(key.encode(), value)

    with webdataset.ShardWriter("shard-%d.tar", maxcount=250, verbose=0) as shards:
        for key, value in RECORDS.items():
            shards.write({"__key__": key, "bin": value})


def check() -> None:
    assert np.array_equal(np.load("samples.npy", mmap_mode="r"), SAMPLES)

    columns = parquet.read_table("parquet", memory_map=True).to_pydict()
    assert dict(zip(columns["key"], columns["value"], strict=True)) == RECORDS

    with h5py.File("samples.h5") as file:
        assert np.array_equal(file["samples"], SAMPLES)

    # LMDB's lock file is memory that its users share, which only one node can have at a time.
    with lmdb.open("lmdb", readonly=True, lock=False) as database, database.begin() as transaction:
        assert {key.decode(): value for key, value in transaction.cursor()} == RECORDS

    shards = webdataset.WebDataset("shard-{0..3}.tar", shardshuffle=False)
    assert {sample["__key__"]: sample["bin"] for sample in shards} == RECORDS


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]]()
