# MELD: sentiment and emotion in dialogues, from frozen encoders.
data:
  class_path: data_modules.MELD
model:
  network:
    init_args: {dropout: 0.5}
  class_balance: 0.3
early_stopping: {patience: 4}
