# MELD's text, with RoBERTa-base tuned by LoRA on whole conversations. The recipe of meld-base.
data:
  class_path: data_modules.MELD
  init_args: {batch_size: 6, modalities: [text]}
encoders:
  tuning: {method: lora}
model:
  network:
    init_args: {dropout: 0.1, reference: 0.0}  # a tuned encoder's features are not centred: their mean is the reference
  encoder_learning_rate: 6.0e-4
  schedule: linear
  averaging: 0.5
  class_balance: 0.25
  label_smoothing: 0.05
trainer: {max_epochs: 4, gradient_clip_val: 1.0}
