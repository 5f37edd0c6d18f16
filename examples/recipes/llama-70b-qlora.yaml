# QLoRA on a 70B model, on four small cards. Stages send little, so the cards need no fast link.
#
#   oslo train examples/recipes/llama-70b-qlora.yaml --data chats.jsonl
#
# Planned for 4 x 24 GB: 16.5 GB on the fullest.
model: meta-llama/Llama-3.3-70B-Instruct
output_dir: outputs/llama-70b-qlora
peft_type: LoRA
quantization: nf4
precision: bf16
max_seq_len: 2048
packing: true

pp_size: 4
dp_size: 1
train_micro_batch_size: 16
pipeline_micro_batch_size: 1
gradient_checkpointing: true
learning_rate: 1e-4
warmup_steps: 10
save_per_n_steps: 100
