# Tune the text encoder with LoRA, on whole conversations.
encoders:
  tuning: {method: lora}
model:
  network:
    init_args: {dropout: 0.1}
  encoder_learning_rate: 6.0e-4
  schedule: linear
  averaging: 0.5
  class_balance: 0.25
  label_smoothing: 0.05
trainer: {max_epochs: 4, gradient_clip_val: 1.0}
