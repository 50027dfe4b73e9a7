# A CNN over word density matrices, and an LSTM with speaker influence (Zhang et al. 2019).
model:
  network: {class_path: qmtl.models.QIN}
encoders:
  text: {words: true}
