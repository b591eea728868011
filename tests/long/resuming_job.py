"""A job that resumes from its newest checkpoint and saves until it is killed: FRAMEWORK FOLDER.

It knows nothing of Mayfly. What it does goes into ./journal, as lines of ATTEMPT EVENT STEP DIGEST.
A checkpoint counts if it has the file that its framework writes last, and must then load.
"""

import hashlib
import os
import re
import shutil
import sys
import time
from pathlib import Path

import torch

ATTEMPT = int(os.environ.get("SLURM_RESTART_COUNT", 0))
STEP_S = 0.15


def note(event, step, digest="-"):
    with open("journal", "a") as journal:
        journal.write(f"{ATTEMPT} {event} {step} {digest}\n")


def steps(directory):
    found = (re.fullmatch(r"checkpoint-(\d+)", name) for name in os.listdir(directory))
    return sorted(int(match[1]) for match in found if match)


def newest(directory, marker, tell=True):
    for step in reversed(steps(directory)):
        path = directory / f"checkpoint-{step}" / marker
        # The Trainer writes its marker in place, so a kill can leave it empty.
        if path.exists() and path.stat().st_size:
            return step
        if tell:
            note("skipped", step)
    return 0


def distributed_checkpoint(directory):
    from torch import distributed
    from torch.distributed import checkpoint

    rank, ranks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    meeting = f"tcp://{os.environ['FIRST_NODE']}:{23000 + ATTEMPT}"
    distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=ranks)
    step = newest(directory, ".metadata", tell=rank == 0)
    state = {f"shard-{rank}": torch.zeros(1 << 19)}
    if step:
        checkpoint.load(state, checkpoint_id=directory / f"checkpoint-{step}")
    assert torch.all(state[f"shard-{rank}"] == step), f"step {step} has another step's shard"
    distributed.barrier()
    if rank == 0:
        note("resumed", step)
    while True:
        time.sleep(STEP_S)
        step += 1
        state[f"shard-{rank}"] += 1
        if rank == 0:
            note("saving", step)
        distributed.barrier()
        checkpoint.save(state, checkpoint_id=directory / f"checkpoint-{step}")
        if rank == 0:
            note("saved", step)
            for old in [it for it in steps(directory) if it < step - 1]:
                shutil.rmtree(directory / f"checkpoint-{old}")


def trainer(directory):
    from transformers import (
        GPT2Config,
        GPT2LMHeadModel,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    def digest(model):
        weights = b"".join(it.detach().numpy().tobytes() for it in model.parameters())
        return hashlib.sha256(weights).hexdigest()

    class Journal(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            note("resumed", state.global_step, digest(model))

        def on_step_end(self, args, state, control, model, **_):
            time.sleep(STEP_S)
            note("saving", state.global_step, digest(model))

        def on_save(self, args, state, control, **_):
            note("saved", state.global_step)

    size = {"vocab_size": 2048, "n_positions": 4, "n_embd": 32, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**size, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": [n, 1, 2, 3], "labels": [n, 1, 2, 3]} for n in range(8)]
    arguments = TrainingArguments(
        directory,
        max_steps=10**6,
        save_steps=1,
        save_total_limit=2,
        use_cpu=True,
        disable_tqdm=True,
    )
    step = newest(directory, "trainer_state.json")
    Trainer(model, arguments, train_dataset=data, callbacks=[Journal]).train(
        resume_from_checkpoint=str(directory / f"checkpoint-{step}") if step else None
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]](Path(sys.argv[2]))
