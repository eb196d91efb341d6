# The BDH paper's size with 1,048,576 neurons, on one node of 8 Ascend devices.
base_config: bdh_25m.yaml
output_dir: output/bdh_800m

model:
  model_config: {latent_total: 1048576}
runner_config: {batch_size: 1, gradient_accumulation_steps: 16}
parallel_config: {data_parallel: 1, model_parallel: 8}
recompute_config: {recompute: true}
