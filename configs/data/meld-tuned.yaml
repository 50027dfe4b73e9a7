# MELD's text, with RoBERTa-base tuned.
extends: tuned
data:
  class_path: data_modules.MELD
  init_args: {batch_size: 6, modalities: [text]}
