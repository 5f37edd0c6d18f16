version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
adapters:
  sql: runs/sql
  support: runs/support
chat_template: templates/support.jinja
max_cache_tokens: 65536
