# LoRA on a mixture of experts, on one card. The experts stay in MXFP4, as they are published.
#
#   oslo train examples/recipes/gpt-oss-20b-lora.yaml --data chats.jsonl
#
# Planned for 1 x 24 GB: 15.5 GB on the fullest.
model: openai/gpt-oss-20b
output_dir: outputs/gpt-oss-20b-lora
peft_type: LoRA
precision: bf16
max_seq_len: 2048
packing: true

dp_size: 1
train_micro_batch_size: 1
gradient_accumulation_steps: 16
gradient_checkpointing: true
learning_rate: 2e-4
warmup_steps: 10
save_per_n_steps: 200
