"""The usual ways of saving a checkpoint, and a model of the states that they pass through.

A state maps each file's path to its bytes, and each link's to its target. A way of saving yields
operations, each a name in `OPERATIONS` and its arguments.
"""

import os

from harness.files import write

SHARDS = ["shard-0", "shard-1", "shard-2"]
KEPT = 2
OPERATIONS = {
    "write": write,
    "mkdir": os.mkdir,
    "rmdir": os.rmdir,
    "remove": os.remove,
    "rename": os.rename,
    "symlink": lambda path, target: os.symlink(target, path),
}


def apply(state, operation, path, argument=None):
    """The state after one operation."""
    if operation in ("write", "symlink"):
        return state | {path: argument}
    if operation == "remove":
        return {name: content for name, content in state.items() if name != path}
    if operation == "rename":
        moved = {name for name in state if f"{name}/".startswith(f"{path}/")}
        kept = {name: content for name, content in state.items() if name not in moved}
        return kept | {argument + name.removeprefix(path): state[name] for name in moved}
    return state


def look(top):
    """The state of a destination, without Mayfly's hidden names."""
    state = {}
    for entry in os.scandir(top):
        if entry.name.startswith(".mayfly-"):
            continue
        if entry.is_symlink():
            state[entry.name] = os.readlink(entry)
        elif entry.is_dir():
            state |= {f"{entry.name}/{name}": content for name, content in look(entry).items()}
        else:
            with open(entry, "rb") as file:
                state[entry.name] = file.read()
    return state


def content(step, name):
    return f"{step} {name};".encode() * 500


def steps_in(state, directory):
    """The step of each shard in a directory, or None for one that is missing."""
    found = (state.get(f"{directory}/{name}") for name in SHARDS)
    return {shard and int(shard.split()[0]) for shard in found}


def is_whole(state, directory):
    steps = steps_in(state, directory)
    return len(steps) == 1 and None not in steps


def fill(directory, step, random):
    for name in random.sample(SHARDS, len(SHARDS)):
        yield "write", f"{directory}/{name}", content(step, name)


def clear(directory, *first):
    for name in [*first, *SHARDS]:
        yield "remove", f"{directory}/{name}"
    yield "rmdir", directory


def in_place(step, random):
    if step == 0:
        yield "mkdir", "last"
    yield from fill("last", step, random)


def temporary_name(step, random):
    yield "write", "model.tmp", content(step, "model")
    yield "rename", "model.tmp", "model"


def dir_rename(step, random):
    yield "mkdir", "tmp"
    yield from fill("tmp", step, random)
    yield "rename", "tmp", f"whole-{step}"


def dir_swap(step, random):
    yield "mkdir", "tmp"
    yield from fill("tmp", step, random)
    if step > 0:
        yield "rename", "whole-last", "old"
    yield "rename", "tmp", "whole-last"
    if step > 0:
        yield from clear("old")


def marker_last(step, random):
    yield "mkdir", f"step-{step}"
    yield from fill(f"step-{step}", step, random)
    yield "write", f"step-{step}/_SUCCESS", b""


def latest_link(step, random):
    yield "mkdir", f"step-{step}"
    yield from fill(f"step-{step}", step, random)
    yield "symlink", "latest.tmp", f"step-{step}"
    yield "rename", "latest.tmp", "latest"


def keep_the_last_n(step, random):
    yield from marker_last(step, random)
    yield "symlink", "latest.tmp", f"step-{step}"
    yield "rename", "latest.tmp", "latest"
    if step >= KEPT:
        yield from clear(f"step-{step - KEPT}", "_SUCCESS")


WAYS = [
    in_place,
    temporary_name,
    dir_rename,
    dir_swap,
    marker_last,
    latest_link,
    keep_the_last_n,
]


def check_resumable(state):
    """Whatever vouches for a checkpoint in this state tells the truth."""
    directories = {os.path.dirname(path) for path in state}
    vouched = {it for it in directories if it.startswith("whole-") or f"{it}/_SUCCESS" in state}
    for directory in vouched | {state[path] for path in state if path == "latest"}:
        assert is_whole(state, directory), f"{directory} has the steps {steps_in(state, directory)}"


def check_order(history, before, state):
    """Nothing has come or gone since `before` ahead of what the job had finished earlier.

    A version that the job has since replaced, renamed or deleted may be left out.
    """
    moments = [0]
    for item in state.items() - before.items():
        held = [moment for moment, past in enumerate(history) if item in past.items()]
        assert held, f"the job never had this {item[0]}"
        moments.append(held[0])
    for path in before.keys() - state.keys():
        had = next(n for n, past in enumerate(history) if past.get(path) == before[path])
        gone = [moment for moment in range(had, len(history)) if path not in history[moment]]
        assert gone, f"the job never deleted {path}"
        moments.append(gone[0])
    lasting = history[max(moments)].items() & history[-1].items()
    assert lasting <= state.items(), f"late: {[path for path, _ in lasting - state.items()]}"
