# Memotion: sentiment, humour, sarcasm, offence and motivation in memes, from text and images.
data:
  class_path: data_modules.Memotion
  init_args: {batch_size: 128}
model: {class_balance: 1.0}
