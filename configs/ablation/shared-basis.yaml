# QPM with one measurement basis for all tasks.
model:
  network:
    init_args: {shared_basis: true}
