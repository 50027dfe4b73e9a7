"""What every network is: settings first, then layers once the data's shape is known."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from torch import Tensor, nn

from qmtl.data.batch import Batch
from qmtl.data.schema import Task
from qmtl.errors import UserError
from qmtl.models.blocks import Named

MAX_SIZE = 4096  # of any whole-number setting
MAX_DIM = 2048  # of a state space


@dataclass
class Output:
    logits: dict[str, Tensor]  # task -> (turns, the task's width)
    outcomes: Tensor | None = None  # (turns, tasks, d), if each task is measured in a basis
    bases: Tensor | None = None  # (tasks, d, d)
    # Classifiers that are trained in the place of `logits`, each on the turns that its mask marks.
    members: list[tuple[dict[str, Tensor], Tensor]] = field(default_factory=list)
    # From tasks A and B, and some of A's classes for each turn (turns, count), to B's logits after each of them.
    conditional: Callable[[str, str, Tensor], Tensor] | None = None
    after_each: dict[tuple[str, str], Tensor] = field(default_factory=dict)  # the same for all of A's, once asked for
    # Named values for each turn, (turns,). They are worked out only when someone asks.
    explain: Callable[[], dict[str, Tensor]] = field(default=dict)


@dataclass(eq=False, repr=False)
class Network(nn.Module):
    """Features to logits. A subclass is a dataclass of settings, and defining it lets saved models name it.

    Args:
        dropout: On the encoders' features.
        single_task: Give each task a whole network of its own, so that they share nothing but the encoders.
    """

    dropout: float = 0.3
    single_task: bool = False

    registry: ClassVar[dict[str, type[Network]]] = {}
    reads_words: ClassVar[bool] = False
    least_modalities: ClassVar[int] = 1
    conditions: ClassVar[bool] = False  # whether its output has a `conditional` for the linked tasks

    def __init_subclass__(cls) -> None:
        Network.registry[cls.registered_name()] = cls

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        self.uncentred: Collection[str] = ()  # the modalities that come from a tuned encoder, unstandardised
        self.linked: Collection[str] = ()  # the tasks that are predicted jointly with another
        for setting in fields(self):
            value, least = getattr(self, setting.name), setting.metadata.get("least", 1)
            if type(value) is int and setting.type in (int, "int") and not least <= value <= MAX_SIZE:
                raise UserError(f"model.network.{setting.name} is {value}, and must be from {least} to {MAX_SIZE}")
        if not 0 <= self.dropout < 1:
            raise UserError(f"model.network.dropout is {self.dropout}, and must be at least 0 and below 1")

    @classmethod
    def registered_name(cls) -> str:
        return (
            f"qmtl.models.{cls.__name__}" if cls.__module__.startswith("qmtl.") else f"{cls.__module__}.{cls.__name__}"
        )

    def settings(self) -> dict[str, Any]:
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}

    def description(self) -> dict[str, Any]:
        """As a recipe or a saved model names it."""
        return {"class_path": self.registered_name(), "init_args": self.settings()}

    @property
    def reach(self) -> int | None:
        """How many earlier turns a turn's answer depends on, if not on all of them."""
        return None

    def check(self, modalities: Sequence[str], tasks: Sequence[Task]) -> None:
        """Raise UserError if the network cannot apply to this data. It is called before anything is extracted."""
        if len(modalities) < self.least_modalities:
            raise UserError(
                f"{type(self).__name__} fuses {self.least_modalities} or more modalities, "
                f"and this data has only {', '.join(modalities)}"
            )

    def idle_settings(self, modalities: Sequence[str], longest: int) -> set[str]:
        """The settings that change nothing on data with these modalities and this longest conversation."""
        return set()

    def build(self, widths: Mapping[str, int], tasks: Sequence[Task]) -> None:
        """Create the layers, given each modality's number of features."""
        raise NotImplementedError

    def refit(self, batches: Callable[[], Iterable[Batch]]) -> None:
        """Set whatever comes from the training data's statistics, not from gradients. Called before each validation."""

    def forward(self, batch: Batch) -> Output:
        raise NotImplementedError


def built(
    settings: Network,
    widths: Mapping[str, int],
    tasks: Sequence[Task],
    uncentred: Collection[str] = (),
    linked: Collection[str] = (),
) -> Network | SingleTasks:
    """A new network with these settings, and its layers."""
    network = type(settings)(**settings.settings())
    if settings.single_task and len(tasks) > 1:
        return SingleTasks({task.name: built(settings, widths, [task], uncentred) for task in tasks})
    network.uncentred, network.linked = uncentred, linked
    network.build(widths, tasks)
    return network


class SingleTasks(Named["Network | SingleTasks"]):
    def refit(self, batches: Callable[[], Iterable[Batch]]) -> None:
        for _, network in self:
            network.refit(batches)

    def forward(self, batch: Batch) -> Output:
        outputs = {task: network(batch) for task, network in self}
        members = [member for output in outputs.values() for member in output.members]
        return Output({task: output.logits[task] for task, output in outputs.items()}, members=members)


def may_be_zero(default: int) -> int:
    return field(default=default, metadata={"least": 0})


def check_dim(dim: int) -> int:
    if dim > MAX_DIM:
        raise UserError(f"the state space has {dim:,} dimensions, over the limit of {MAX_DIM:,}")
    return dim
