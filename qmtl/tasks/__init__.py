"""All that depends on the kind of a label. Importing a kind registers it, and none imports torch until it trains."""

from qmtl.tasks.classification import Classification
from qmtl.tasks.multilabel import Multilabel
from qmtl.tasks.ordinal import Ordinal
from qmtl.tasks.polarity import Polarity
from qmtl.tasks.regression import Regression
from qmtl.tasks.task import Label, Rule, Task

__all__ = ["Classification", "Label", "Multilabel", "Ordinal", "Polarity", "Regression", "Rule", "Task"]
