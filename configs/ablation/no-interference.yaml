# QPM with its modalities mixed instead of superposed.
model:
  network:
    init_args: {interference: false}
