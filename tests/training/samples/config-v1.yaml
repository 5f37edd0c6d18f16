version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: chats.jsonl
tp_size: 2
epoch: 3
peft_type: LoRA
peft_config: {r: 8}
learning_rate: 1e-4
ds_config:
  zero_optimization: {stage: 1}
  optimizer: {type: AdamW, params: {eps: 1e-8}}
