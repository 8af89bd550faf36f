# Llama-3-70B with QLoRA. The 4-bit weights are sharded as far as the cards need: not at all on cards of 80 GB.
#   composer -n 8 recipes/train.py yamls/llama-3-70b-qlora.yaml
# It reads the model-written sample data. For your own, add to the command:
#   train_loader.dataset.hf_name=train.jsonl eval_loader.dataset.hf_name=validation.jsonl
max_seq_len: 2048

model:
  name: hf_causal_lm
  pretrained_model_name_or_path: meta-llama/Meta-Llama-3-70B
  load_in_4bit: true  # needs the `qlora` extra
  master_weights_dtype: bfloat16
  peft_config:
    peft_type: LORA
    r: 16
    lora_alpha: 32
    lora_dropout: 0.05
    target_modules: all-linear

train_loader:
  dataset:
    hf_name: data/train.jsonl
    packing_ratio: auto
eval_loader:
  dataset:
    hf_name: data/validation.jsonl
    packing_ratio: auto

algorithms:
  liger:
    recompute: full
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
optimizer:
  name: decoupled_adamw
  lr: 1.0e-4
  weight_decay: 0
scheduler:
  name: cosine_with_warmup
  t_warmup: 0.03dur
  alpha_f: 0.1

max_duration: 2ep
global_train_batch_size: 16
device_train_microbatch_size: 1
precision: amp_bf16
eval_first: true
eval_interval: 1ep

fsdp_config:
  sharding_strategy: AUTO

save_interval: 500ba
save_num_checkpoints_to_keep: 1
callbacks:
  hf_checkpointer:
    precision: bfloat16
    adapters: apart  # with the 4-bit base in hf/base; merged, the export would take 141 GB
