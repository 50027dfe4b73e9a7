# MELD's text, with a 7B decoder tuned by LoRA, sized for one 40 GB GPU. It has not been run at this size.
extends: meld-tuned
encoders:
  text: {name: Qwen/Qwen2.5-7B}
  tuning: {precision: bfloat16, checkpointing: true, window: 1024}
model: {encoder_learning_rate: 2.0e-4}
trainer: {max_epochs: 3}
