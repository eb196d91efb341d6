# The BDH paper's recipe on a model that a CPU can train: RoPE with decay, 2,048-byte windows, and a state that is
# carried from each window to the next. The slopes, the dropout and the rates are our own choice.
base_config: ../base/small.yaml
output_dir: output/paper

model:
  model_config:
    seq_length: 2048
    dropout: 0.1
    rotary_embedding: rope
    alibi_slopes: [0.25, 0.0625, 0.015625, 0.00390625]  # ALiBi's own for 4 heads: 2 ** (-8 (h + 1) / 4)

training: {tbptt_chunk_size: 2048, tbptt_persist_across_steps: true, min_logical_block_size: 32768}
runner_config: {batch_size: 2, max_steps: 1000}
lr_schedule: {type: PolynomialWithWarmUpLR, learning_rate: 1e-3, lr_end: 1e-4, power: 1, warmup_ratio: 0.05}
runner_wrapper: {zclip: {enabled: true}}
