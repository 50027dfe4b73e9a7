# Words as tensor products of modalities, with partial traces (Li et al. 2021).
model:
  network: {class_path: qmtl.models.QMF}
encoders:
  text: {words: true}
