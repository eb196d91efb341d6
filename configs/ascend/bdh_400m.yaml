# The BDH paper's size with 524,288 neurons, on one node of 8 Ascend devices.
base_config: bdh_25m.yaml
output_dir: output/bdh_400m

model:
  model_config: {latent_total: 524288}
runner_config: {batch_size: 1, gradient_accumulation_steps: 16}
parallel_config: {data_parallel: 1, model_parallel: 8}
