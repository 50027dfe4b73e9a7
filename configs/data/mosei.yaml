# CMU-MOSEI, which is like MOSI and ten times its size. Pass the download as --data.root.
extends: mosi
data:
  class_path: data_modules.MOSEI
  init_args: {batch_size: 64}
early_stopping: {patience: 4}
