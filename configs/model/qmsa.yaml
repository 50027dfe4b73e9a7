# A density matrix for each modality, with two-slit fusion (Zhang et al. 2018). Needs two modalities.
model:
  network: {class_path: qmtl.models.QMSA}
encoders:
  text: {words: true}
