# Memotion: sentiment, humour, sarcasm, offence and motivation in memes, from text and images.
data:
  class_path: data_modules.Memotion
  init_args: {batch_size: 128}
model:
  network:
    init_args: {dropout: 0.5}
  class_balance: 1.0  # the competition's score is macro F1
early_stopping: {patience: 4}
