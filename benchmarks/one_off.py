"""The script that a careful user would write without qmtl, as the baseline of whole commands.

    python -m benchmarks.one_off prepare FOLDER        encodes FOLDER/{train,val,test}.csv
    python -m benchmarks.one_off fit FOLDER EPOCHS...  trains once for each count, from any earlier weights
    python -m benchmarks.one_off test FOLDER

It batches texts by length, keeps their features, and trains the same QPM as batched density matrices under stock
Lightning. It makes no checks, checkpoints, calibration or report.
"""

import sys
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from sklearn.metrics import f1_score

from data_modules import Custom
from qmtl.data.batch import EncodedSplit
from qmtl.data.streams import Stream
from qmtl.encoders import Encoders, hub
from qmtl.hardware import default_device
from qmtl.models import QPM
from qmtl.models.network import built
from tests import dense

TASKS = ["sentiment", "emotion"]


@torch.inference_mode()
def prepare(data, folder):
    tokenizer, model = (hub.load(kind, Encoders().text) for kind in ("AutoTokenizer", "AutoModel"))
    model.to(default_device())
    for name in ("train", "val", "test"):
        texts = [turn.text for turn in data.corpus[name].turns]
        features = torch.empty(len(texts), model.config.hidden_size)
        for rows in torch.tensor(list(map(len, tokenizer(texts).input_ids))).argsort().split(32):
            tokens = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt").to(model.device)
            mask = tokens.attention_mask[..., None]
            features[rows] = ((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)).cpu()
        np.save(folder / f"{name}.npy", features.numpy())


class Dense(pl.LightningModule):
    def __init__(self, tasks):
        super().__init__()
        self.network, self.found = built(QPM(), {"text": 768}, tasks), []

    def forward(self, batch):
        outcomes = dense.qpm_layers(self.network, *self.network.embed(batch)[:3])
        return list(dense.classify(self.network.heads, outcomes, self.network.dim).values())

    def training_step(self, batch):
        loss = sum(map(torch.nn.functional.cross_entropy, self(batch), batch.labels.values()))
        self.log("loss", loss, batch_size=len(batch))
        return loss

    def validation_step(self, batch):
        self.found.append(
            torch.stack(
                [torch.stack(list(batch.labels.values())), torch.stack([logits.argmax(1) for logits in self(batch)])]
            )
        )

    def on_validation_epoch_end(self):
        print([f1_score(*pair, average="weighted") for pair in torch.cat(self.found, -1).cpu().unbind(1)])
        self.found.clear()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 2e-3)


def loader(data, folder, name):
    split, features = data.corpus[name], np.load(folder / f"{name}.npy")
    encoded = EncodedSplit(split, {"text": Stream.of(list(features), features.shape[1])})
    return torch.utils.data.DataLoader(
        range(len(split)), 16, shuffle=name == "train", collate_fn=lambda chosen: encoded.batch(np.array(chosen))
    )


def main(action, folder, *epochs):
    folder = Path(folder)
    data = Custom(*(str(folder / f"{name}.csv") for name in ("train", "val", "test")), tasks=TASKS)
    if action == "prepare":
        prepare(data, folder)
        return
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
    for count in epochs or [0]:
        module, weights = Dense(data.tasks), folder / "weights.pt"
        if weights.exists():
            module.load_state_dict(torch.load(weights))
        trainer = pl.Trainer(max_epochs=int(count), devices=1, default_root_dir=folder, **quiet)
        if action == "fit":
            trainer.fit(module, loader(data, folder, "train"), loader(data, folder, "val"))
            torch.save(module.state_dict(), weights)
        trainer.validate(module, loader(data, folder, "test"))


if __name__ == "__main__":
    main(*sys.argv[1:])
