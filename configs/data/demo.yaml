# A small model-written sample with text, sound and pictures, and all three tasks.
data:
  class_path: data_modules.Demo
encoders:
  text: {name: sentence-transformers/all-MiniLM-L6-v2}
trainer: {max_epochs: 20}
