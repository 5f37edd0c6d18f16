"""How far oslo's quantized models are from bitsandbytes' own in evaluation, and both from the unquantized one.

A distance is the root mean square of the difference between two models' logits. The text is perplexity.py's.
"""

import argparse
from typing import Any

import harness
import perplexity
import torch
import torch.distributed as dist
import transformers
from torch import Tensor

import oslo

FORMATS = {"int8": {"load_in_8bit": True}, "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}


@torch.no_grad()
def evaluate(library: Any, form: str | None, rows: Tensor, options: argparse.Namespace) -> Any:
    dtype = harness.DTYPES[options.dtype]
    config = transformers.BitsAndBytesConfig(**FORMATS[form], bnb_4bit_compute_dtype=dtype) if form else None
    auto, arguments = library.AutoModelForCausalLM, {"quantization_config": config, "dtype": dtype}
    if library is oslo:
        model = auto.from_pretrained_with_parallel(options.model, **arguments)
    else:
        model = auto.from_pretrained(options.model, device_map={"": rows.device}, **arguments)
    return model.eval()(input_ids=rows, labels=rows)


def distance(one: Any, other: Any) -> float:
    return (one.logits.float() - other.logits.float()).square().mean().sqrt().item()


def main() -> None:
    parser = perplexity.text_parser(__doc__, batch_size=4)
    parser.set_defaults(dtype="fp32")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows = perplexity.read_rows(options).to(options.device)
    backend = dist.get_default_backend_for_device(rows.device)  # which tells oslo the device
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    exact = evaluate(transformers, None, rows, options)
    table = {"unquantized": {"loss": exact.loss.item()}}
    for form in FORMATS:
        theirs, ours = (evaluate(library, form, rows, options) for library in (transformers, oslo))
        for side, output in {"bitsandbytes": theirs, "oslo": ours}.items():
            table[f"{form}, {side}"] = {"loss": output.loss.item(), "from unquantized": distance(output, exact)}
        table[f"{form}, oslo"]["from bitsandbytes"] = distance(ours, theirs)
    dist.destroy_process_group()
    formats = {"loss": "{:.4f}", "from unquantized": "{:.2f}", "from bitsandbytes": "{:.2f}"}
    harness.report(__file__, options, table, formats)


if __name__ == "__main__":
    main()
