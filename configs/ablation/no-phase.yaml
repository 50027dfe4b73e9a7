# QPM with real amplitudes and real bases.
model:
  network:
    init_args: {phase: false}
