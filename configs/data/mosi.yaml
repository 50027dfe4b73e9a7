# CMU-MOSI: how positive an opinion is, from -3 to 3. Pass the download as --data.root.
data:
  class_path: data_modules.MOSI
  init_args: {batch_size: 32}
model:
  network:
    init_args: {dropout: 0.5}
