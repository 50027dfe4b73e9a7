# MUStARD: sarcasm, sentiment and emotion in sitcom clips, from text, audio and video.
data:
  class_path: data_modules.MUStARD
  init_args: {batch_size: 32}
model:
  network:
    init_args: {dropout: 0.5}
  class_balance: 0.3
early_stopping: {patience: 6}
