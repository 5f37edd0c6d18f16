# LoRA on an 8B model, on one card.
#
#   oslo train examples/recipes/llama-8b-lora.yaml --data chats.jsonl
#
# Planned for 1 x 24 GB: 17.7 GB on the fullest.
model: meta-llama/Llama-3.1-8B-Instruct
output_dir: outputs/llama-8b-lora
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
