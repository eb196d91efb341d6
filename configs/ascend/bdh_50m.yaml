# The BDH paper's size with 65,536 neurons, on one node of 8 Ascend devices.
base_config: bdh_25m.yaml
output_dir: output/bdh_50m

model:
  model_config: {latent_total: 65536}
runner_config: {batch_size: 1, gradient_accumulation_steps: 2}
parallel_config: {data_parallel: 8, model_parallel: 1}
