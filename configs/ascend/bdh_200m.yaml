# The BDH paper's size with 262,144 neurons, on one node of 8 Ascend devices.
base_config: bdh_25m.yaml
output_dir: output/bdh_200m

model:
  model_config: {latent_total: 262144}
runner_config: {batch_size: 1, gradient_accumulation_steps: 8}
parallel_config: {data_parallel: 2, model_parallel: 4}
