# QPM's real-valued twin, with the same inputs, readout width and parameter count.
model:
  network: {class_path: qmtl.models.Classical}
