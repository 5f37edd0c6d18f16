version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
name: helper
description: Answers questions about orders
endpoint_prefix: support
service_type: chat
tensor_parallel_size: 2
replicas: 2
devices: [0, 1, 2, 3]
