"""torchrun --nproc-per-node 3 with_trainer.py"""

import torch
from digits import SAMPLES, Classifier, report
from transformers import Trainer, TrainingArguments

from quorumsgd.integrations.transformers import Protect

arguments = TrainingArguments(
    "runs/trainer",
    max_steps=30,
    per_device_train_batch_size=32,
    learning_rate=0.03,
    use_cpu=torch.cuda.device_count() < 3,
    report_to="none",
)
model, protect = Classifier(), Protect(f=1)
Trainer(model, arguments, train_dataset=SAMPLES, callbacks=[protect]).train()
report(model, protect.guard.suspects)
