"""With TRL's DPOTrainer, teach a model to prefer a line's own ending to the same in capitals.

    shardmesh run --standalone --nproc-per-node 4 examples/integrations/with_dpo.py --tp 2 --out tuned

`from_pretrained("tuned")` opens the result.
"""

from common import halves, has_checkpoint, parse, settings
from datasets import Dataset
from trl import DPOConfig

from shardmesh.integrations.trl import DPOTrainer

job = parse(__doc__)
pairs = [{"prompt": start, "chosen": end, "rejected": end.upper()} for start, end in map(halves, job.lines)]
trainer = DPOTrainer(
    job.model,
    args=DPOConfig(**settings(job), learning_rate=5e-6),
    train_dataset=Dataset.from_list(pairs),
    processing_class=job.tokenizer,
    mesh=job.mesh,
)
trainer.train(resume_from_checkpoint=has_checkpoint(job))
trainer.save_model()
