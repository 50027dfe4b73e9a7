"""Settings that were given, and that change nothing for this job."""

from collections.abc import Mapping
from typing import Any

from qmtl.data.corpus import Corpus
from qmtl.encoders.settings import ENCODED
from qmtl.training.folder import LIMITS, flatten
from qmtl.training.module import MultitaskModule

_NEVER_IDLE = ("model.task_weights", "wandb.group")  # a test's score is weighted too, and a study names its own group


def idle_settings(
    given: Mapping[str, Any], settings: Mapping[str, Any], corpus: Corpus, module: MultitaskModule, testing: bool
) -> list[str]:
    """Of the flags or keywords. A recipe serves many jobs, so what it says in vain is no mistake."""
    network = module.network.idle_settings(
        corpus.modalities, max(split.lengths.max() for split in corpus.splits.values())
    )
    idle_unless = {
        ("model.teacher_share", "model.teach_unlabelled"): module.teacher_names,
        ("data.transcripts",): module.teach_unlabelled,
        ("model.encoder_learning_rate",): settings["encoders"]["tuning"]["method"] != "frozen",
        ("model.class_balance", "model.label_smoothing"): any(task.classes for task in corpus.tasks),
        ("model.incompatibility_weight", "model.network.shared_basis"): len(corpus.tasks) > 1,
        ("model.joint",): sum(task.exclusive for task in corpus.tasks) > 1,
        ("model.", "early_stopping.", *LIMITS): not testing,
        ("wandb.",): settings["wandb"]["project"],
        tuple(f"model.network.{name}" for name in network): False,
        tuple(f"encoders.{name}." for name in ENCODED if name not in corpus.modalities): False,
    }
    prefixes = tuple(prefix for names, matters in idle_unless.items() if not matters for prefix in names)
    return [name for name in flatten(given) if name.startswith(prefixes) and not name.startswith(_NEVER_IDLE)]
