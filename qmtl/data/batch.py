"""The one typed batch: whole conversations, their turns held flat, with no padding."""

from collections.abc import Container
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

NO_LABEL = -100  # what cross_entropy ignores


def send(values: Tensor, device: torch.device | str) -> Tensor:
    """Copy to a device. A copy from the host need not wait for the GPU's queue, as by default it does."""
    return values.to(device, non_blocking=values.is_cpu)


@dataclass
class Batch:
    offsets: Tensor  # (conversations + 1,): conversation c is turns offsets[c] to offsets[c + 1]
    position: Tensor  # (turns,): how many turns of its conversation come before each turn
    speaker: Tensor  # (turns,): numbered within the conversation, by first appearance; -1 if unknown
    features: dict[str, Tensor]  # modality -> (turns, width), zero where absent
    present: dict[str, Tensor]  # modality -> (turns,)
    labels: Tensor  # (turns, tasks)
    source: Tensor  # (turns,): which data set of a joint run
    rows: Tensor  # (turns,): each turn's place in its split
    words: Tensor | None = None  # (all the turns' tokens, width), for word-level models
    word_counts: Tensor | None = None  # (turns,)
    tokens: list[list[list[int]]] = field(default_factory=list)  # ids by conversation and turn, for a tuned encoder
    step_labels: Tensor | None = None  # the labels of the whole step, over all ranks and accumulated batches

    def __len__(self) -> int:
        return len(self.position)

    def to(self, device: torch.device | str) -> "Batch":
        def move(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: move(item) for name, item in value.items()}
            return send(value, device) if isinstance(value, Tensor) else value

        return Batch(**{item.name: move(getattr(self, item.name)) for item in fields(self)})

    def only(self, modalities: Container[str]) -> "Batch":
        """The batch with every other modality absent."""
        kept = replace(self, present={name: mask for name, mask in self.present.items() if name in modalities})
        return kept if "text" in modalities else replace(kept, words=None, word_counts=None)

    def neighbours(self, lags: Tensor) -> tuple[Tensor, Tensor]:
        """For each turn and lag, the turn that many before it (after it, if negative), and whether there is one."""
        lengths = self.offsets.diff()
        place = self.position[:, None] - lags
        exists = (place >= 0) & (place < lengths.repeat_interleave(lengths, output_size=len(self))[:, None])
        return torch.arange(len(self), device=lags.device)[:, None] - lags * exists, exists
