# Entanglement between pairs of modalities (Gkoumas et al. 2021). Needs two modalities.
model:
  network: {class_path: qmtl.models.EFNN}
