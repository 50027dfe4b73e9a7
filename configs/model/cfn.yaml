# Fuzzy context and unsharp measurement (Zhang et al. 2021).
model:
  network: {class_path: qmtl.models.CFN}
