# All the weights of a 30B hybrid, on rows of 131,072 tokens. Each of two context ranks holds half a row.
#
#   torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint FIRST_MACHINE:29500 \
#       -m oslo train examples/recipes/nemotron-3-nano-long-context.yaml --data documents.jsonl
#
# Planned for 16 x 80 GB: 51.9 GB on the fullest.
model: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
output_dir: outputs/nemotron-3-nano-long-context
peft_type: ALL
precision: bf16
max_seq_len: 131072
packing: true

cp_size: 2
dp_size: 8
ep_size: 4
fsdp: true
train_micro_batch_size: 1
gradient_checkpointing: true
mlp_tile_size: 8192  # for still longer rows, add offload_activations: true
router_bias_rate: 0.001  # keeps the experts' loads even, with no auxiliary loss
learning_rate: 1e-5
warmup_steps: 20
save_per_n_steps: 100
