# All the weights of a mixture of 256 experts, on two machines. Each machine's cards divide the experts.
#
#   torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint FIRST_MACHINE:29500 \
#       -m oslo train examples/recipes/qwen3.5-35b-a3b-full.yaml --data chats.jsonl
#
# Planned for 16 x 80 GB: 41.0 GB on the fullest.
model: Qwen/Qwen3.5-35B-A3B
model_args: {output_router_logits: true}  # adds the routers' auxiliary loss
output_dir: outputs/qwen3.5-35b-a3b-full
peft_type: ALL
precision: bf16
max_seq_len: 4096
packing: true

dp_size: 16
ep_size: 8
fsdp: true
train_micro_batch_size: 2
gradient_checkpointing: true
learning_rate: 1e-5
warmup_steps: 50
save_per_n_steps: 500
