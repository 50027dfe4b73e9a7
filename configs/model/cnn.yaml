# A classical CNN over words.
model:
  network: {class_path: qmtl.models.TextCNN}
encoders:
  text: {words: true}
