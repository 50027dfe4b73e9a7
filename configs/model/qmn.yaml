# QIN on each modality, with two-slit fusion (Zhang et al. 2020). Needs two modalities.
model:
  network: {class_path: qmtl.models.QMN}
encoders:
  text: {words: true}
