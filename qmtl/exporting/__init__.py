"""`qmtl export`: a model as ONNX graphs, which `qmtl.inference.exported` runs."""
