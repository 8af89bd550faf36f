trainer: lightning
run_dir: pairs
max_seq_len: 96
model:
  pretrained_model_name_or_path: base
  peft_config:
    r: 2
    lora_alpha: 4
    target_modules:
    - q_proj
    - v_proj
    - down_proj
tokenizer:
  name: tokenizer
train_loader:
  dataset:
    hf_name: pairs.jsonl
optimizer:
  lr: 0.05
  weight_decay: 0
algorithms:
  liger: {}
max_duration: 4ba
global_train_batch_size: 2
device_train_microbatch_size: 1
precision: fp32
progress_bar: false
save_interval: 2ba
autoresume: true
objective:
  name: dpo
