# A tiny LLaVA from random weights learns the colours of drawn shapes. It trains in seconds on a CPU.
# docs/images.md says how to put a real model and your own images in their place.
max_seq_len: 128

model:
  pretrained: false
  config_overrides:
    model_type: llava
    image_token_index: 512
    vision_feature_layer: -1
    text_config:
      model_type: llama
      vocab_size: 513
      hidden_size: 64
      intermediate_size: 128
      num_hidden_layers: 2
      num_attention_heads: 4
      bos_token_id: 0
      eos_token_id: 1
    vision_config:
      model_type: clip_vision_model
      image_size: 32
      patch_size: 8
      hidden_size: 32
      intermediate_size: 64
      num_hidden_layers: 2
      num_attention_heads: 2
tokenizer:
  name: tiny-processor

# Drawn by data/draw_shapes.py.
train_loader:
  dataset:
    hf_name: data/shapes/train.jsonl
    chat_template: true
eval_loader:
  dataset:
    hf_name: data/shapes/validation.jsonl
    chat_template: true

algorithms:
  liger: {}
  gradient_clipping:
    clipping_threshold: 1.0
optimizer:
  name: adamw
  lr: 3.0e-3
scheduler:
  name: cosine_with_warmup
  t_warmup: 5ba
  alpha_f: 0.1

max_duration: 100ba
global_train_batch_size: 8
device_train_microbatch_size: 8
precision: amp_bf16  # fp32 where there is no GPU
eval_first: true
eval_interval: 50ba
