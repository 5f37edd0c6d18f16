import pytest
import transformers


@pytest.fixture(scope="session")
def tokenizer(small_gpt2):
    return transformers.AutoTokenizer.from_pretrained(small_gpt2)
