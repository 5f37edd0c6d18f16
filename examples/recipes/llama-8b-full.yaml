# All the weights of an 8B model, on one machine. FSDP2 divides the fp32 weights and AdamW's state.
#
#   oslo train examples/recipes/llama-8b-full.yaml --data chats.jsonl
#
# Planned for 8 x 80 GB: 51.5 GB on the fullest.
model: meta-llama/Llama-3.1-8B-Instruct
output_dir: outputs/llama-8b-full
peft_type: ALL
precision: bf16
max_seq_len: 8192
packing: true

dp_size: 8
fsdp: true
train_micro_batch_size: 1
gradient_accumulation_steps: 2
learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_steps: 50
save_per_n_steps: 500
async_save: true
