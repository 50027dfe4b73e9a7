"""QPM's classical twin."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qmtl.data.batch import Batch
from qmtl.data.schema import Task
from qmtl.fast_cpu import Dropout
from qmtl.models.blocks import Heads, Imprint, Named, Window
from qmtl.models.network import Output
from qmtl.models.qpm import Contextual


@dataclass(eq=False, repr=False)
class Classical(Contextual):
    """A real network with QPM's inputs, context window and readout width, and as near as may be its parameter count."""

    def build(self, widths: Mapping[str, int], tasks: Sequence[Task]) -> None:
        self.sizes = [2 * self.state_dim, 2 * self.context_dim]
        embedded, readouts = sum(self.sizes), self.dim * len(tasks)
        # The two dense layers get the parameters that QPM spends on its bases.
        hidden = max(2, round(readouts * (self.dim - 1) / (embedded + 1 + readouts)))
        self.drop = Dropout(self.dropout)
        self.channels = Named({name: nn.Linear(width, embedded) for name, width in widths.items()})
        self.context = Window(self.window, self.lookahead)
        self.norm = nn.LayerNorm(embedded)
        self.fusion = nn.Linear(embedded, hidden)
        self.readouts = Named({task.name: nn.Linear(hidden, self.dim) for task in tasks})
        self.heads = Heads(self.dim, tasks, self.head_width)
        self.imprints = Named({task.name: Imprint(task, self.dim) for task in tasks if task.name in self.linked})

    def forward(self, batch: Batch) -> Output:
        embedded = [
            channel(self.drop(batch.features[name])) * batch.present[name][:, None] for name, channel in self.channels
        ]
        own, as_context = torch.stack(embedded).sum(0).split(self.sizes, dim=-1)
        turns, exists, weights = self.context(batch)
        earlier = as_context.index_select(0, turns.flatten()).unflatten(0, turns.shape)
        context = (earlier * (weights * exists)[..., None]).sum(1)
        fused = self.fusion(self.norm(torch.cat([own, context], dim=-1)))
        readouts = {task: layer(fused) for task, layer in self.readouts}

        def chained(first: str, second: str, classes: Tensor) -> Tensor:
            told = readouts[second][:, None] + nn.functional.embedding(classes, self.imprints[first]())
            return self.heads[second](nn.functional.gelu(told))

        return Output(self.heads(nn.functional.gelu(torch.stack(list(readouts.values()), dim=1))), conditional=chained)
