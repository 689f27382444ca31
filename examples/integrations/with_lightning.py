"""Fine-tune a language model with Lightning's Trainer.

    shardmesh run --standalone --nproc-per-node 4 examples/integrations/with_lightning.py --tp 2 --out tuned

`from_pretrained("tuned")` opens the result.
"""

import lightning
import torch
from common import parse
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoModelForCausalLM, DataCollatorForLanguageModeling

from shardmesh.checkpoint import export_pretrained
from shardmesh.integrations.lightning import TrainerStrategy


class Tuned(lightning.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).train()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-5)


job = parse(__doc__)
collate = DataCollatorForLanguageModeling(job.tokenizer, mlm=False)
samples = [job.tokenizer(line, truncation=True, max_length=512) for line in job.lines]
saver = ModelCheckpoint(job.out, "checkpoint-{step}", save_top_k=-1, every_n_train_steps=max(job.steps // 2, 1))
strategy, module = TrainerStrategy(job.mesh, kwargs=dict(collate(samples[:2]))), Tuned(job.model)
trainer = lightning.Trainer(strategy=strategy, max_steps=job.steps, callbacks=[saver], logger=False)
saved = sorted(job.out.glob("*.ckpt/shardmesh.index.json"), key=lambda index: index.stat().st_mtime)
loader = torch.utils.data.DataLoader(samples, job.rows, collate_fn=collate)
trainer.fit(module, loader, ckpt_path=saved[-1].parent if saved else None)
export_pretrained(module.model, job.out)
