# A classical BiLSTM over words.
model:
  network: {class_path: qmtl.models.BiLSTM}
encoders:
  text: {words: true}
