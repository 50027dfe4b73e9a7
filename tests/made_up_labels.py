"""Rows whose labels, of every kind, follow from a feature vector."""

import numpy as np

from tests.made_up import write_table

TASKS = ["mood", "sign", "stars", "valence", "tags"]


def mixed_rows(count=300, seed=0):
    """`mood` settles `sign`. A tenth of each task's labels is missing."""
    random, rows = np.random.default_rng(seed), []
    for number, x in enumerate(random.normal(size=(count, 4)).round(3)):
        mood = ("cross", "sad", "glad")[int(np.digitize(x[0] + 0.3 * random.normal(), (-0.6, 0.2)))]
        labels = {
            "mood": mood,
            "sign": "up" if mood == "glad" else "down",
            "stars": str(int(np.clip(3 + 1.2 * x[1], 1, 5))),
            "valence": f"{10 + 2 * x[2] + 0.5 * random.normal():.3f}",
            "tags": ",".join(tag for tag, on in {"a": x[3] > 0, "b": x[0] > 0.5, "c": x[3] <= 0.3}.items() if on),
        }
        known = {task: label if random.random() < 0.9 else "" for task, label in labels.items()}
        rows.append({"conversation": number // 3, "x": x.tolist(), **known})
    return rows


def mixed_table(path, count=300, seed=0):
    """Flags for such a table."""
    rows = mixed_rows(count, seed)
    write_table(path, [list(rows[0]), *(row.values() for row in rows)])
    data = [f"--data.train={path}", "--data.features=[x]", f"--data.tasks={TASKS}", "--data.kinds={stars: ordinal}"]
    return [*data, "--data.batch_size=8", "--model.learning_rate=0.02", "--model.network.dropout=0"]


def settings(table, tasks=("mood", "sign"), epochs=2, **more):
    """The same job for the Python interface."""
    data = {"train": table, "features": ["x"], "tasks": list(tasks), "batch_size": 8}
    model = {"learning_rate": 0.02, "network": {"dropout": 0}} | more.pop("model", {})
    return {
        "data": data,
        "model": model,
        "trainer": {"max_epochs": epochs} | more.pop("trainer", {}),
        "report": False,
    } | more
