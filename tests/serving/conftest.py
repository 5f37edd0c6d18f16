import pytest
import torch
import transformers

from tests.support import models


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    """A narrow, random Llama with a chat tokenizer whose 259 tokens are mostly bytes, so that it writes any script."""
    folder = tmp_path_factory.mktemp("chatty")
    source = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = source.train_new_from_iterator(["a"], 259)
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "num_hidden_layers": 2}
    torch.manual_seed(0)
    model = models.plain("LlamaForCausalLM", **sizes)
    model.save_pretrained(folder)
    return folder
