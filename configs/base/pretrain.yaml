# Pre-training of a gated BDH on the Megatron corpus data/pretrain.{bin,idx}. The Ascend and GPU files build on it.
# The rate has not been tuned at this size. Make the corpus with
#   dragon preprocess --input FILE... --output-prefix data/pretrain --append-eod
# For a corpus of other tokens than bytes, change `tokenizer` too.
seed: 0
output_dir: output/pretrain

model:
  model_config:
    model_type: bdh
    seq_length: 2048
    n_layer: 8
    n_embd: 256
    n_head: 4
    latent_total: 32768
    gating: {enabled: true}
    rotary_embedding: rope
    dropout: 0.1
    normalization: {affine: false}
    initialization: {kind: simple_normal, residual_scaling: {kind: disabled}}

tokenizer: {type: byte}
train_dataset:
  data_loader:
    type: BlendedMegatronDatasetDataLoader
    config:
      data_path: [data/pretrain]
      split: 99, 1, 0

runner_config: {batch_size: 1, max_steps: 10000}
optimizer: {type: Muon, betas: [0.9, 0.95], eps: 1e-8, weight_decay: 0.1}
lr_schedule: {type: CosineWithWarmUpLR, learning_rate: 1e-3, lr_end: 1e-4, warmup_ratio: 0.02}
runner_wrapper: {use_clip_grad: true, max_grad_norm: 1.0}

eval_step_interval: 500
callbacks:
  - {type: MFLossMonitor}
  - {type: CheckpointMonitor, save_checkpoint_steps: 500, keep_checkpoint_max: 3, async_save: true, remove_redundancy: true}
