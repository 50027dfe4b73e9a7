"""A job: what a command line asks for, and all that can be found wrong with it before it runs."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from qmtl.data.schema import SPLITS, SplitName
from qmtl.datamodule import ConversationData
from qmtl.encoders import hub
from qmtl.encoders.settings import ENCODED
from qmtl.errors import UserError
from qmtl.models.saved import SavedModel
from qmtl.training import launch
from qmtl.training.module import MultitaskModule
from qmtl.training.run_folder import RunFolder
from qmtl.training.selection import BestEpoch
from qmtl.training.tracking import Wandb


@dataclass
class Job:
    config: dict[str, Any]  # complete: it is what config.yaml holds
    module: MultitaskModule
    data: ConversationData
    trainer_options: dict[str, Any]
    best: BestEpoch
    wandb: Wandb
    out: Path
    start: SavedModel | None = None  # the model to fine-tune, or to test
    scoring_only: bool = False

    @property
    def splits(self) -> tuple[SplitName, ...]:
        if self.scoring_only:
            return ("test",)
        return SPLITS if self.config["test"] and self.data.has_test else ("train", "val")

    @property
    def ancestors(self) -> list[SavedModel]:
        """The models whose training data the scored model has learned from."""
        return [model for model in (self.start, None if self.scoring_only else self.module.teacher) if model]

    def check(self) -> None:
        self.check_inputs()
        RunFolder(self.out).check(self.config)

    def check_inputs(self) -> None:
        """Read the data and fetch the encoders, and find all that can be found wrong without heavy work."""
        launch.check_options(self.trainer_options)
        self.data.encoders.check()
        if (
            self.module.schedule == "linear"
            and max(self.trainer_options["max_epochs"] or -1, self.trainer_options["max_steps"]) < 1
        ):
            raise UserError("model.schedule linear needs trainer.max_epochs or trainer.max_steps")
        if self.scoring_only:
            assert self.start is not None
            self.data.conform(self.start.tasks, list(self.start.widths))
        for name in self.splits:
            self.data.split(name)
        if not self.scoring_only:
            self.module.check(self.data)
            self.best.check(self.data)
        self.data.check_media()
        for modality in set(self.data.modalities) & set(ENCODED):
            encoder = getattr(self.data.encoders, modality)
            if Path(encoder.name).expanduser().is_dir():
                encoder.name = str(Path(encoder.name).expanduser().absolute())
            encoder.revision = hub.identity(encoder)
        self.config["encoders"] = asdict(self.data.encoders)
