# The job of `make train`: a gated BDH of 0.9M parameters on text that every Python installation has. It needs no network.
base_config: ../base/small.yaml
output_dir: output/python_docs

model:
  model_config: {n_layer: 3, latent_total: 2048, seq_length: 128, gating: {enabled: true}}
runner_config: {batch_size: 16, max_steps: 300}
optimizer: {type: Muon, betas: [0.9, 0.95], weight_decay: 0.1}
lr_schedule: {type: LinearWithWarmUpLR, learning_rate: 8e-3, warmup_steps: 20}
runner_wrapper: {use_clip_grad: true}
eval_step_interval: 50

generation: {prompt: "The class ", max_tokens: 300, temperature: 0.8, top_k: 20}
