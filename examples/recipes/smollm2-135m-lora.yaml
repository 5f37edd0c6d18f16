# LoRA on a small chat model, at 2 x 2. It runs on a laptop's CPU, as four processes.
#
#   oslo train examples/recipes/smollm2-135m-lora.yaml --data examples/recipes/chats.jsonl
#
# Planned for 4 x 4 GB: 0.7 GB on the fullest.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: outputs/smollm2-135m-lora
peft_type: LoRA
precision: fp32
max_seq_len: 512

tp_size: 2
pp_size: 2
dp_size: 1
train_micro_batch_size: 4
train_epochs: 2
