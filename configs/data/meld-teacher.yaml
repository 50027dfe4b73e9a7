# MELD's text, with RoBERTa-large tuned. The teacher of meld-base.
extends: meld-tuned
encoders:
  text: {name: FacebookAI/roberta-large}
  tuning: {frozen_layers: 6}
model: {encoder_learning_rate: 4.0e-4}
trainer: {max_epochs: 3}
