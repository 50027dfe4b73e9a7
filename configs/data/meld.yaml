# MELD: sentiment and emotion in dialogues, from frozen encoders.
data:
  class_path: data_modules.MELD
