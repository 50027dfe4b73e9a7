"""Every score that some kind of task has, by its name in metrics.json."""

from qmtl.tasks import Task
from qmtl.tasks.task import Score

SCORES = {name: score for kind in Task.kinds.values() for name, score in kind.scores.items()} | {
    "nll": Score("NLL", is_share=False, is_error=True),
    "joint_nll": Score("joint NLL", is_share=False, is_error=True),
}
