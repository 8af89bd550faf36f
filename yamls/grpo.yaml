# GRPO of SmolLM2-135M-Instruct, which learns to answer sums in a few tokens. Small enough for a laptop's CPU.
max_seq_len: 256  # for a prompt

model:
  name: hf_causal_lm
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

objective:
  name: grpo
  rewards: ["liger_lightning.rewards:final_answer"]  # or your own, as module:function
  generations: 8
  max_new_tokens: 12
  temperature: 0.7

# Rows of system, prompt and answer: see data/README.md.
train_loader:
  dataset:
    hf_name: data/sums.jsonl
    chat_template: true
eval_loader:
  dataset:
    hf_name: data/sums-validation.jsonl
    chat_template: true

algorithms:
  liger: {}
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
optimizer:
  name: decoupled_adamw
  lr: 2.0e-5
  weight_decay: 0

max_duration: 8ba
global_train_batch_size: 4  # prompts
device_train_microbatch_size: 8  # replies
precision: amp_bf16  # fp32 where there is no GPU
eval_first: true
eval_interval: 4ba
log_to_console: true
