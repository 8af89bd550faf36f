trainer: lightning
run_dir: long-text
max_seq_len: 24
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
    hf_name: long.jsonl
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
