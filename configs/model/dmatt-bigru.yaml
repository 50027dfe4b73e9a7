# A BiGRU with density-matrix attention (Guo et al. 2019).
model:
  network: {class_path: qmtl.models.DMAttBiGRU}
encoders:
  text: {words: true}
