# No earlier turns as context.
model:
  network:
    init_args: {window: 0}
