# All the weights of a 27B hybrid, on one machine. FSDP2 divides the fp32 weights and AdamW's state.
#
#   oslo train examples/recipes/qwen3.5-27b-full.yaml --data chats.jsonl
#
# Planned for 8 x 80 GB: 70.3 GB on the fullest.
model: Qwen/Qwen3.5-27B
output_dir: outputs/qwen3.5-27b-full
peft_type: ALL
precision: bf16
max_seq_len: 4096
packing: true

dp_size: 8
fsdp: true
train_micro_batch_size: 1
gradient_accumulation_steps: 4
gradient_checkpointing: true
learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_steps: 50
save_per_n_steps: 500
async_save: true
