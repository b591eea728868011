"""A seeded training job that resumes from its newest checkpoint: FRAMEWORK DATA OUTPUT.

It knows nothing of Mayfly. Under Slurm, each attempt but the last comes to rest a few steps in,
prints "waiting", and is requeued there.
"""

import os
import re
import shutil
import sys
import time
from pathlib import Path

import torch

STEPS = 14
REQUEUES = int(os.environ.get("REQUEUES", 0))
ATTEMPT = int(os.environ.get("SLURM_RESTART_COUNT", 0))


def rest_if_due(step):
    if ATTEMPT < REQUEUES and step == 3 * ATTEMPT + 3:
        print(f"waiting in attempt {ATTEMPT}", flush=True)
        time.sleep(600)


def saved_steps(output):
    names = os.listdir(output) if output.exists() else []
    return sorted(int(match[1]) for it in names if (match := re.fullmatch(r"checkpoint-(\d+)", it)))


def samples(data):
    return [list(path.read_bytes()) for path in sorted(data.iterdir())]


def distributed_checkpoint(data, output):
    from torch import distributed
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    distributed.init_process_group("gloo")
    rank, inputs = distributed.get_rank(), torch.tensor(samples(data)) / 255
    model = torch.nn.Sequential(torch.nn.Linear(8, 600), torch.nn.Linear(600, 600))
    optimizer = torch.optim.Adam(model.parameters())

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    first = max(saved_steps(output), default=0)
    if first:
        checkpoint.load(loaded := state(), checkpoint_id=output / f"checkpoint-{first}")
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    print(f"resumed at {first}", flush=True)
    distributed.barrier()
    for step in range(first + 1, STEPS + 1):
        optimizer.zero_grad()
        model(inputs[2 * step + rank]).square().mean().backward()
        for parameter in model.parameters():
            distributed.all_reduce(parameter.grad)
        optimizer.step()
        if step % 2 == 0:
            checkpoint.save(state(), checkpoint_id=output / f"checkpoint-{step}")
            for old in saved_steps(output)[:-2] if rank == 0 else []:
                shutil.rmtree(output / f"checkpoint-{old}")
        distributed.barrier()
        rest_if_due(step)
    if rank == 0:
        torch.save(model.state_dict(), output / "weights")
    distributed.destroy_process_group()


def trainer(data, output):
    import transformers

    class Requeues(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            print(f"resumed at {state.global_step}", flush=True)

        def on_step_begin(self, args, state, control, **_):
            rest_if_due(state.global_step)

    size = {"vocab_size": 256, "n_positions": 8, "n_embd": 128, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**size, bos_token_id=0, eos_token_id=0)
    arguments = transformers.TrainingArguments(
        str(output),
        max_steps=STEPS,
        save_steps=2,
        save_total_limit=2,
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"input_ids": it, "labels": it} for it in samples(data)]
    model = transformers.GPT2LMHeadModel(config)
    job = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Requeues])
    job.train(resume_from_checkpoint=bool(saved_steps(output)))
    torch.save(model.state_dict(), output / "weights")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    globals()[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
