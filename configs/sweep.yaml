# A W&B sweep, not a recipe: `wandb sweep configs/sweep.yaml`, then `qmtl sweep` or `wandb agent`.
program: qmtl
method: bayes
metric: {name: val/score, goal: maximize}
command: ["${env}", "${program}", fit, --config, meld, --test, "false", --wandb.project, qmtl, "${args}"]
parameters:
  model.learning_rate: {distribution: log_uniform_values, min: 0.0003, max: 0.01}
  model.network.dropout: {min: 0.1, max: 0.7}
  model.network.state_dim: {values: [8, 16, 32]}
  model.class_balance: {min: 0.0, max: 0.6}
