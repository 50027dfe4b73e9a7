# QPM, the default network: a complex embedding, interference fusion, and one basis for each task.
model:
  network: {class_path: qmtl.models.QPM}
