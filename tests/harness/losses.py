"""Programs on every node save files and append to one log, while nodes are lost and replaced."""

import json
import os
import random
import time
from pathlib import Path

from harness.files import CHUNK, read
from harness.launched import LaunchedCluster
from harness.trees import contents

NODES = 4
KEPT = 3


def content(name):
    chance = random.Random(name)
    return chance.randbytes(chance.choice([100, 100, 50_000, 3 * CHUNK]))


def save_until(stop, journal, prefix):
    """Saves by rename and removes old saves. Notes in `journal` what has been acknowledged."""
    with open(journal, "a", buffering=1) as notes, open("ckpt/log", "ab", buffering=0) as log:
        for number in range(10**6):
            name = f"{prefix}-{number}"
            with open(f"ckpt/{name}.tmp", "wb") as draft:
                draft.write(content(name))
            os.rename(f"ckpt/{name}.tmp", f"ckpt/{name}")
            log.write(f"{name}\n".encode())
            notes.write(f"saved {name}\n")
            if number >= KEPT:
                notes.write(f"removing {prefix}-{number - KEPT}\n")
                os.unlink(f"ckpt/{prefix}-{number - KEPT}")
                notes.write(f"removed {prefix}-{number - KEPT}\n")
            if os.path.exists(stop):
                return number
            time.sleep(0.02)


def verify(journal):
    events = {"saved": set(), "removing": set(), "removed": set()}
    for event, name in map(str.split, Path(journal).read_text().splitlines()):
        events[event].add(name)
    found = {name for name in os.listdir("ckpt") if name != "log"}
    assert events["saved"] - events["removing"] <= found and not found & events["removed"]
    for name in found:
        if name.endswith(".tmp"):
            assert name.removesuffix(".tmp") not in found | events["saved"]
            assert content(name.removesuffix(".tmp")).startswith(read(f"ckpt/{name}"))
        else:
            assert read(f"ckpt/{name}") == content(name), name
    logged = read("ckpt/log").decode().split()
    assert len(logged) == len(set(logged)) and events["saved"] <= set(logged)
    return len(events["saved"])


def lose_and_replace(directory, rounds):
    """Returns how many saves were acknowledged. No program on a living node may get an error."""
    journal, out, chance = directory / "journal", directory / "out", random.Random(rounds)
    options = ["--copies", 2, "--deadline", "3s", "--drain", "ckpt", out, "--drain-deletes"]
    with LaunchedCluster(directory, NODES, *options) as cluster:
        programs = [cluster.agent(rank) for rank in range(NODES)]
        programs[0](os.mkdir, "ckpt")
        for turn in range(rounds):
            lost, stop = chance.randrange(NODES) if turn else 0, directory / f"stop-{turn}"
            saving = [
                program.start(save_until, stop, journal, f"{turn}-{rank}")
                for rank, program in enumerate(programs)
            ]
            time.sleep(chance.uniform(0.2, 1))
            cluster.lose(lost)
            time.sleep(chance.choice([0, 1, 5]))
            cluster.replace(lost)
            cluster.await_two_copies(lost)
            stop.touch()
            assert all(it.result() > 0 for rank, it in enumerate(saving) if rank != lost)
            programs[lost] = cluster.agent(lost)
            saved = programs[lost](verify, journal)

        report = json.loads(cluster.mayfly(0, "check", "--json").stdout)
        assert report["repaired"] == []
        cluster.mayfly(0, "drain", "--wait")
        whole = {k: v for k, v in programs[0](contents, "ckpt").items() if not k.endswith(".tmp")}
        assert whole.items() <= contents(out).items()
    return saved
