"""Train a LoRA adapter over a base that no rank ever holds whole.

    shardmesh run --standalone --nproc-per-node 4 examples/integrations/with_peft.py --tp 2 --out tuned

`AutoPeftModelForCausalLM.from_pretrained("tuned")` opens the result.
"""

import torch
from common import has_checkpoint, parse, settings
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorForLanguageModeling, TrainingArguments

from shardmesh.integrations.transformers import Trainer

job = parse(__doc__)
with torch.device("meta"):
    base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.model), dtype=torch.float32)
trainer = Trainer(
    get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")),
    TrainingArguments(**settings(job), learning_rate=1e-3),
    data_collator=DataCollatorForLanguageModeling(job.tokenizer, mlm=False),
    train_dataset=[job.tokenizer(line, truncation=True, max_length=512) for line in job.lines],
    mesh=job.mesh,
    pretrained=True,
)
trainer.train(resume_from_checkpoint=has_checkpoint(job))
trainer.save_model()
