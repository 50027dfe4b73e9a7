# A network of its own for each task.
model:
  network:
    init_args: {single_task: true}
