"""Starting a new model from a saved one. Everything is matched by name, never by position."""

import torch

from qmtl.data.schema import class_key
from qmtl.models.blocks import Named
from qmtl.models.model import Model
from qmtl.models.saved import SavedModel


@torch.no_grad()
def transfer(parent: SavedModel, model: Model) -> list[str]:
    """Copy into `model` what it shares with `parent`, and say what was kept."""
    own, old_tasks = model.state_dict(), {task.name: task for task in parent.tasks}
    unused = dict(parent.weights)
    model.inherited = set(parent.weights)
    lines = []
    for task in model.tasks:
        old = [class_key(name) for name in old_tasks[task.name].classes] if task.name in old_tasks else []
        rows = {row: old.index(class_key(name)) for row, name in enumerate(task.classes) if class_key(name) in old}
        for name in [name for name in unused if name in own and f".{Named.slot(task.name)}.classes." in name]:
            if own[name].shape[1:] == unused[name].shape[1:]:
                own[name][list(rows)] = unused.pop(name)[list(rows.values())].to(own[name])
        kept = ", ".join(task.classes[row] for row in rows)
        new = ", ".join(name for row, name in enumerate(task.classes) if row not in rows)
        lines.append(
            f"task {task.name}: " + (f"kept its head for {kept}" + (f"; new: {new}" if new else "") if old else "new")
        )
    for name in [name for name in unused if name in own and own[name].shape == unused[name].shape]:
        own[name].copy_(unused.pop(name))
    lines += [
        f"modality {name}: {'kept' if parent.widths.get(name) == width else 'new'}"
        for name, width in model.widths.items()
    ]
    if tuned := [name for name in parent.weights if name.startswith("text.")]:
        lines.append(f"tuned text encoder: kept {sum(name not in unused for name in tuned)} of {len(tuned)} tensors")
    if resized := [name for name in unused if name in own and not name.startswith("text.")]:
        lines.append(f"new, because their sizes differ: {', '.join(resized)}")
    return lines
