# MOSI's text, with RoBERTa-base tuned.
extends: tuned
data:
  class_path: data_modules.MOSI
  init_args: {batch_size: 16, modalities: [text]}
encoders:
  tuning: {frozen_layers: 3, template: "{text}"}
