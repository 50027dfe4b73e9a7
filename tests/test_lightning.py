"""The module under a plain Trainer, with Lightning's own callbacks and loggers."""

import json
import subprocess
import sys

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch

import qmtl
from data_modules import Custom
from qmtl.encoders import Encoders, TextEncoder, Tuning
from qmtl.training.module import MultitaskModule
from tests import made_up
from tests.made_up_labels import TASKS, mixed_rows

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
RELOAD = """
import json, sys, pytorch_lightning as pl
from qmtl.training.module import MultitaskModule
from tests.test_lightning import QUIET, data
module = MultitaskModule.load_from_checkpoint(sys.argv[1], weights_only=True)
print(json.dumps(pl.Trainer(logger=False, **QUIET).validate(module, datamodule=data(), verbose=False)))
"""


def data():
    return Custom(pd.DataFrame(mixed_rows(150)), features=["x"], tasks=TASKS, batch_size=8)


def trainer(**options):
    return pl.Trainer(**QUIET, **{"logger": False, "enable_checkpointing": False} | options)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("plain"), MultitaskModule(learning_rate=0.05)
    best = pl.callbacks.ModelCheckpoint(folder, monitor="val/score", mode="max", save_last=True)
    callbacks = [best, pl.callbacks.EarlyStopping("val/score", mode="max", patience=1)]
    own = trainer(max_epochs=30, callbacks=callbacks, enable_checkpointing=True, logger=pl.loggers.CSVLogger(folder))
    own.fit(module, datamodule=data())
    return own, module, best


def test_the_best_checkpoint_scores_in_a_new_process_what_was_recorded(fitted):
    own, _, best = fitted
    said = subprocess.run(
        [sys.executable, "-c", RELOAD, best.best_model_path], capture_output=True, text=True, check=True
    )
    assert json.loads(said.stdout)[0]["val/score"] == best.best_model_score.item()
    assert own.current_epoch < 30
    logged = pd.read_csv(f"{own.logger.log_dir}/metrics.csv")
    assert logged["val/score"].max() == pytest.approx(best.best_model_score.item())


def test_a_fresh_module_tests_predicts_and_saves_from_a_checkpoint(fitted, tmp_path):
    module, path = MultitaskModule(), fitted[2].best_model_path
    (scores,) = trainer().test(module, datamodule=data(), ckpt_path=path, verbose=False)
    assert scores["test/mood/accuracy"] > 0.5
    predicted = [found for batch in trainer().predict(module, datamodule=data()) for found in batch]
    module.save(tmp_path)
    loaded = qmtl.load(tmp_path).predict(mixed_rows(150))
    assert predicted
    for found in predicted:
        assert found["valence"] == pytest.approx(loaded[int(found["id"])]["valence"], abs=1e-4)
        assert found["mood"]["label"] == loaded[int(found["id"])]["mood"]["label"]


def test_after_fitting_the_module_is_the_one_last_validated(fitted):
    _, module, _ = fitted
    last = module.scores["val/nll"]
    assert trainer().validate(module, datamodule=data(), verbose=False)[0]["val/nll"] == pytest.approx(last)


class Hooked(MultitaskModule):
    def on_before_optimizer_step(self, optimizer):
        super().on_before_optimizer_step(optimizer)
        self.stepped = True


def test_lightnings_own_resuming_goes_on_from_the_unaveraged_weights(tmp_path):
    whole, first, second = Hooked(), Hooked(), Hooked()
    trainer(max_epochs=3).fit(whole, datamodule=data())
    trainer(max_epochs=1, enable_checkpointing=True, default_root_dir=tmp_path).fit(first, datamodule=data())
    trainer(max_epochs=3).fit(second, datamodule=data(), ckpt_path=next(tmp_path.rglob("*.ckpt")))
    torch.testing.assert_close(second.state_dict(), whole.state_dict())
    assert second.stepped


def test_an_objective_that_is_set_is_the_one_used():
    module = MultitaskModule(weight_decay=0, averaging=0)
    module.objective = lambda output, batch: output.logits["mood"].square().mean()
    (own := trainer(max_steps=2)).fit(module, datamodule=data())
    trained = {task for task, head in module.model.network.heads if next(head.parameters()) in own.optimizers[0].state}
    assert trained == {"mood"}


def test_a_tuned_checkpoint_is_small_and_refuses_data_with_other_encoders(tiny, tmp_path):
    from data_modules import MELD

    text, root = TextEncoder(str(tiny.parent / "text")), str(made_up.meld(tmp_path / "meld"))
    tuned = MELD(root, modalities=["text"], encoders=Encoders(text, tuning=Tuning("lora")))
    own, module = trainer(max_epochs=1), MultitaskModule()
    own.fit(module, datamodule=tuned)
    own.save_checkpoint(tmp_path / "a.ckpt")
    assert all(
        "lora" in name for name in torch.load(tmp_path / "a.ckpt")["state_dict"] if name.startswith("model.text.")
    )
    assert bytes(tiny.parent) not in (tmp_path / "a.ckpt").read_bytes()
    loaded = MultitaskModule.load_from_checkpoint(tmp_path / "a.ckpt")
    assert trainer().validate(loaded, datamodule=tuned)[0]["val/nll"] == pytest.approx(module.scores["val/nll"])
    with pytest.raises(qmtl.UserError, match="other encoders"):
        trainer().validate(loaded, datamodule=MELD(root, modalities=["text"], encoders=Encoders(text)))
