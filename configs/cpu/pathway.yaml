# Pathway's reference model exactly, with the settings of its own training script: 25M parameters on Tiny Shakespeare.
# Its export goes back to Pathway's code with `dragon convert --to pathway`.
base_config: shakespeare.yaml
output_dir: output/pathway

model:
  model_config: {n_layer: 6, n_embd: 256, latent_total: 32768, seq_length: 512, dropout: 0.1}
runner_config: {batch_size: 1, gradient_accumulation_steps: 32, max_steps: 3000}
