# All the weights of an 8B model, on rows of 131,072 tokens. Each of four context ranks holds a quarter of a row.
#
#   oslo train examples/recipes/llama-8b-long-context.yaml --data documents.jsonl
#
# Planned for 4 x 80 GB: 50.2 GB on the fullest.
model: meta-llama/Llama-3.1-8B-Instruct
output_dir: outputs/llama-8b-long-context
peft_type: ALL
precision: bf16
max_seq_len: 131072
packing: true

cp_size: 4
dp_size: 1
fsdp: true
train_micro_batch_size: 1
gradient_accumulation_steps: 4
gradient_checkpointing: true
mlp_tile_size: 8192  # for still longer rows, add offload_activations: true
learning_rate: 1e-5
warmup_steps: 20
save_per_n_steps: 100
