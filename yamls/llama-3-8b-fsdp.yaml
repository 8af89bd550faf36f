# Llama-3-8B, every weight, sharded over eight GPUs.
#   composer -n 8 recipes/train.py yamls/llama-3-8b-fsdp.yaml
# It reads the model-written sample data. For your own, add to the command:
#   train_loader.dataset.hf_name=train.jsonl eval_loader.dataset.hf_name=validation.jsonl
max_seq_len: 4096

model:
  name: hf_causal_lm
  pretrained_model_name_or_path: meta-llama/Meta-Llama-3-8B

train_loader:
  dataset:
    hf_name: data/train.jsonl
    packing_ratio: auto
eval_loader:
  dataset:
    hf_name: data/validation.jsonl
    packing_ratio: auto

algorithms:
  liger: {}
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
optimizer:
  name: decoupled_adamw
  lr: 1.0e-5
  weight_decay: 0
scheduler:
  name: cosine_with_warmup
  t_warmup: 0.03dur
  alpha_f: 0.1

max_duration: 2ep
global_train_batch_size: 32
device_train_microbatch_size: 2
precision: amp_bf16
eval_first: true
eval_interval: 1ep

fsdp_config:
  sharding_strategy: AUTO
  mixed_precision: PURE
  activation_checkpointing: true
  state_dict_type: sharded

save_interval: 500ba
save_num_checkpoints_to_keep: 1
callbacks:
  hf_checkpointer:
    precision: bfloat16
