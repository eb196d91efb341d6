# Fine-tunes the model of pretrain.yaml on the Megatron corpus data/finetune, with memory and positions cleared between
# documents.
base_config: pretrain.yaml
run_mode: finetune
load_checkpoint: output/gpu_pretrain
output_dir: output/gpu_finetune

train_dataset:
  data_loader:
    config: {data_path: [data/finetune], reset_attention_mask: true, reset_position_ids: true, eod_mask_loss: true}

runner_config: {gradient_accumulation_steps: 8, max_steps: 1000}
lr_schedule: {learning_rate: 1e-4, lr_end: 1e-5}
eval_step_interval: 100
