# A quantum-like recurrence over the conversation (Li et al. 2021).
model:
  network: {class_path: qmtl.models.QMNN}
