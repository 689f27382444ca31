"""Fine-tune a language model with transformers' Trainer.

    shardmesh run --standalone --nproc-per-node 4 examples/integrations/with_trainer.py --tp 2 --out tuned

No rank ever holds the whole model. `from_pretrained("tuned")` opens the result.
"""

from common import has_checkpoint, parse, settings
from transformers import DataCollatorForLanguageModeling, TrainingArguments

from shardmesh.integrations.transformers import Trainer

job = parse(__doc__)
trainer = Trainer(
    job.model,
    TrainingArguments(**settings(job), learning_rate=5e-5),
    data_collator=DataCollatorForLanguageModeling(job.tokenizer, mlm=False),
    train_dataset=[job.tokenizer(line, truncation=True, max_length=512) for line in job.lines],
    processing_class=job.tokenizer,
    mesh=job.mesh,
)
trainer.train(resume_from_checkpoint=has_checkpoint(job))
trainer.save_model()
