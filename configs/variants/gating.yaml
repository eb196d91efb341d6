# Gated BDH, with all of its parts.
base_config: plain.yaml
output_dir: output/variants/gating

model:
  model_config:
    gating: {enabled: true, layer_gains: true, merge_predictions: true}
