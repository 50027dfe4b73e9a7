# MUStARD: sarcasm, sentiment and emotion in sitcom clips, from text, audio and video.
data:
  class_path: data_modules.MUStARD
