# QLoRA on a 31B model, on two small cards. Stages send little, so the cards need no fast link.
#
#   oslo train examples/recipes/gemma-4-31b-qlora.yaml --data chats.jsonl
#
# Planned for 2 x 24 GB: 15.7 GB on the fullest.
model: google/gemma-4-31B-it
output_dir: outputs/gemma-4-31b-qlora
peft_type: LoRA
quantization: nf4
precision: bf16
max_seq_len: 2048
packing: true

pp_size: 2
dp_size: 1
train_micro_batch_size: 16
pipeline_micro_batch_size: 1
gradient_checkpointing: true
learning_rate: 1e-4
warmup_steps: 10
save_per_n_steps: 100
