# Classifiers as observables on a qubit (Gkoumas et al. 2021). Needs two modalities and binary tasks.
model:
  network: {class_path: qmtl.models.DecisionFusion}
