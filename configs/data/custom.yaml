# Your own table: pass --data.train FILE --data.tasks '[COLUMN, ...]'.
data:
  class_path: data_modules.Custom
