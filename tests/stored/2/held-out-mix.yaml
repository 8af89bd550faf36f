trainer: lightning
run_dir: held-out-mix
max_seq_len: 64
model:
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
tokenizer:
  name: tokenizer
train_loader:
  dataset:
    eval_fraction: 0.3
    mix:
    - hf_name: shelves.jsonl
    - hf_name: some-shelves.jsonl
    - hf_name: more-shelves.jsonl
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
eval_interval: 2ba
