"""Fine-tune on packed rows with TRL's SFTTrainer.

    shardmesh run --standalone --nproc-per-node 4 examples/integrations/with_sft.py --tp 2 --out tuned

`from_pretrained("tuned")` opens the result.
"""

from common import has_checkpoint, parse, settings
from datasets import Dataset
from trl import SFTConfig

from shardmesh.integrations.trl import SFTTrainer

job = parse(__doc__)
trainer = SFTTrainer(
    job.model,
    SFTConfig(**settings(job), packing=True, max_length=128),
    train_dataset=Dataset.from_dict({"text": job.lines}),
    processing_class=job.tokenizer,
    mesh=job.mesh,
)
trainer.train(resume_from_checkpoint=has_checkpoint(job))
trainer.save_model()
