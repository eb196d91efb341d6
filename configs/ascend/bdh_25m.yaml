# The smallest of the BDH paper's sizes (width 256, 8 layers, 32,768 neurons) on one node of 8 Ascend devices.
# It trains as the paper does: plain BDH with RoPE and decay, carried state, adaptive clipping, and AdamW with a linear
# schedule. The slopes, the streams' length and the batch are our own choice. The larger sizes build on this file. All
# have a global batch of 16 rows, so at most 16 replicas. The rows' state takes 128 KiB a neuron, in memory and in each
# checkpoint: 4 GiB here, and 128 GiB at 800M.
base_config: ../base/pretrain.yaml
output_dir: output/bdh_25m
context: {device_target: Ascend, max_device_memory: 58GB}

model:
  model_config:
    latent_total: 32768
    compute_dtype: bfloat16
    gating: {enabled: false}
    alibi_slopes: [0.25, 0.0625, 0.015625, 0.00390625]  # ALiBi's own for 4 heads

training: {tbptt_persist_across_steps: true, min_logical_block_size: 32768}
runner_config: {batch_size: 2, max_steps: 40000}
optimizer: {type: AdamW, betas: [0.9, 0.95], weight_decay: 0.1}
lr_schedule: {type: PolynomialWithWarmUpLR, learning_rate: 1e-3, lr_end: 1e-4, power: 1, warmup_steps: 1000}
runner_wrapper: {use_clip_grad: false, zclip: {enabled: true}}

use_parallel: true
parallel_config: {data_parallel: 8}
parallel: {parallel_mode: 1}
