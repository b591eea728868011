"""Prepares a data set, trains a tiny GPT-2 with the Trainer, and resumes from its checkpoint.

It needs no network. Point HF_HOME and TMPDIR at the mount to put the caches there too.
"""

import json
import os
import random

import datasets
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

VOCABULARY = 64
TOKENS = 16


def prepare() -> datasets.Dataset:
    generator = random.Random(0)
    with open("corpus.jsonl", "w") as corpus:
        for _ in range(256):
            tokens = generator.choices(range(VOCABULARY), k=TOKENS)
            print(json.dumps({"input_ids": tokens}), file=corpus)
    raw = datasets.Dataset.from_json("corpus.jsonl")
    raw.map(lambda row: {"labels": row["input_ids"]}, num_proc=2).save_to_disk("prepared")
    prepared = datasets.load_from_disk("prepared")
    assert list(prepared["labels"]) == list(raw["input_ids"])
    return prepared


def train(data: datasets.Dataset, resume_from: str | None) -> GPT2LMHeadModel:
    set_seed(0)
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=TOKENS,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = GPT2LMHeadModel(config)
    arguments = TrainingArguments(
        "run", max_steps=6, save_steps=2, save_total_limit=2, use_cpu=True, disable_tqdm=True
    )
    Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=resume_from)
    assert sorted(os.listdir("run")) == ["checkpoint-4", "checkpoint-6"], "the oldest is removed"
    return model


def main() -> None:
    data = prepare()
    unbroken = train(data, resume_from=None)
    train(data, resume_from="run/checkpoint-4").save_pretrained("final")
    resumed = GPT2LMHeadModel.from_pretrained("final")
    for expected, found in zip(unbroken.parameters(), resumed.parameters(), strict=True):
        assert torch.equal(expected, found)


if __name__ == "__main__":
    main()
