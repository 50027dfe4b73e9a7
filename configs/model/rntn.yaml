# A classical recursive tensor network (Socher et al. 2013), over a balanced tree of words.
model:
  network: {class_path: qmtl.models.RNTN}
encoders:
  text: {words: true}
