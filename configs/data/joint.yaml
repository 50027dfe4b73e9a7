# MELD, MUStARD and Memotion at once, from folders of those names under --data.root.
data:
  class_path: data_modules.Joint
  init_args:
    batch_size: 64
    sets:
      meld: {class_path: data_modules.MELD}
      mustard: {class_path: data_modules.MUStARD}
      memotion:
        class_path: data_modules.Memotion
        init_args: {tasks: [sentiment, sarcasm]}
model:
  network:
    init_args: {dropout: 0.5}
  class_balance: 0.3
early_stopping: {patience: 4}
