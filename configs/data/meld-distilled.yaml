# meld-tuned, learning from a run of meld-teacher too. The recipe of meld-base.
extends: meld-tuned
model:
  teacher: ./runs/meld-teacher
  label_smoothing: 0
