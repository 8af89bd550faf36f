# Resolved by liger-lightning. Tokens and keys are left out.
format_version: 1
trainer: lightning
run_name: closed-text
run_dir: closed-text
seed: 17
max_seq_len: 64
model:
  name: hf_causal_lm
  pretrained: false
  config_overrides:
    model_type: llama
    vocab_size: 512
    hidden_size: 4
    intermediate_size: 8
    num_hidden_layers: 1
    num_attention_heads: 1
    initializer_range: 0.3
    tie_word_embeddings: true
  master_weights_dtype: float32
  load_in_4bit: false
  allow_embedding_resizing: false
  trust_remote_code: false
tokenizer:
  name: tokenizer
  kwargs: {}
train_loader:
  name: finetuning
  dataset:
    hf_name: closed.jsonl
    hf_kwargs: {}
    chat_template: false
    mix: []
    max_seq_len: 64
    shuffle: true
    target_prompts: none
    target_responses: last
    overflow: truncate
  drop_last: false
optimizer:
  name: decoupled_adamw
  lr: 0.05
  weight_decay: 0.0
scheduler:
  name: constant
algorithms:
  liger: {}
  gradient_clipping: false
  neftune: false
max_duration: 4ba
global_train_batch_size: 2
device_train_microbatch_size: 1
precision: fp32
dist_timeout: 600.0
eval_interval: 1ep
eval_first: false
eval_subset_num_batches: -1
progress_bar: false
log_to_console: false
console_log_interval: 1ba
callbacks:
  speed_monitor: {}
  memory_monitor: {}
  training_guard: {}
  runtime_estimator: false
  lr_monitor: false
  hf_checkpointer:
    overwrite: false
  early_stopper: false
  generate_callback: false
loggers:
  tensorboard: false
  wandb: false
  mlflow: false
save_interval: 2ba
save_num_checkpoints_to_keep: -1
save_overwrite: false
autoresume: true
load_weights_only: false
load_trusted: false
