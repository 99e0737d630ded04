"""Short runs of Trainer on tiny models."""

import torch
from transformers import Trainer, TrainingArguments

ROWS = [{"input_ids": row, "labels": row} for row in torch.arange(256).view(16, 16)]
QUIET = {"report_to": [], "use_cpu": True, "disable_tqdm": True, "logging_strategy": "no"}


def train(model, folder, callback=None, resume=None, trainer=Trainer, **options):
    options = {"max_steps": 4, "save_steps": 1, "learning_rate": 1e-5, "per_device_train_batch_size": 4} | options
    arguments = TrainingArguments(folder, **QUIET | options)
    made = trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS, callbacks=[callback] if callback else [])
    made.train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{resume}"))
    return made
