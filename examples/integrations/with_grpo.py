"""With TRL's GRPOTrainer, teach a model to end a line in few letters.

    shardmesh run --standalone --nproc-per-node 4 examples/integrations/with_grpo.py --tp 2 --out tuned

`from_pretrained("tuned")` opens the result.
"""

from common import halves, has_checkpoint, parse, settings
from datasets import Dataset
from trl import GRPOConfig

from shardmesh.integrations.trl import GRPOTrainer


def brevity(completions: list[str], **_: object) -> list[float]:
    return [-len(text) / 100 for text in completions]


job = parse(__doc__)
trainer = GRPOTrainer(
    job.model,
    brevity,
    GRPOConfig(**settings(job), num_generations=4, max_completion_length=8, learning_rate=5e-6),
    train_dataset=Dataset.from_dict({"prompt": [halves(line)[0] for line in job.lines]}),
    processing_class=job.tokenizer,
    mesh=job.mesh,
)
trainer.train(resume_from_checkpoint=has_checkpoint(job))
trainer.save_model()
