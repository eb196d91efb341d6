# The BDH paper's size with 131,072 neurons, on one node of 8 Ascend devices.
base_config: bdh_25m.yaml
output_dir: output/bdh_100m

model:
  model_config: {latent_total: 131072}
runner_config: {batch_size: 1, gradient_accumulation_steps: 4}
parallel_config: {data_parallel: 4, model_parallel: 2}
