"""A sharded model behind Flask. Run `python examples/flask_app.py`, and open /generate?text=The+harbour+was."""

import os

from flask import Flask, jsonify, request

from oslo import AutoModelForCausalLM, AutoTokenizer

NAME = os.environ.get("MODEL", "EleutherAI/gpt-neo-125m")
NEW_TOKENS = 24

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained_with_parallel(NAME, tensor_parallel_size=2, deployment=True).fuse()
app = Flask(__name__)


@app.get("/generate")
def generate():
    prompt, room = tokenizer(request.args.get("text", ""), return_tensors="pt"), model.config.max_position_embeddings
    if not 0 < prompt["input_ids"].numel() <= room - NEW_TOKENS:
        return jsonify(error=f"Give a text of 1 to {room - NEW_TOKENS} tokens."), 400
    tokens = model.generate(
        **prompt,
        max_new_tokens=NEW_TOKENS,
        num_beams=3,
        no_repeat_ngram_size=2,
        fused_no_repeat_ngram_blocking=True,
        pad_token_id=tokenizer.eos_token_id,
    )
    return jsonify(text=tokenizer.decode(tokens[0], skip_special_tokens=True))


@app.errorhandler(ChildProcessError)
def worker_ended(error):
    return jsonify(error=str(error)), 503


app.run("127.0.0.1", int(os.environ.get("PORT", 5000)))
