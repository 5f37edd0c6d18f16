import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from oslo.serving.text import StopStrings, TokenDecoder


@pytest.fixture(scope="module")
def gpt2():
    return transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")


def pieces(tokenizer, tokens, stops=(), before=()):
    decoder, stopper, found = TokenDecoder(tokenizer, tokenizer.all_special_ids, before), StopStrings(stops), []
    for place, token in enumerate(tokens, 1):
        is_last = place == len(tokens)
        found.append(stopper.add(decoder.add(token) + (decoder.flush() if is_last else ""), is_last))
        if stopper.has_stopped:
            break
    return found


@settings(deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 255) | st.integers(0, 50256), min_size=1, max_size=30))
def test_the_pieces_join_to_the_whole_text(gpt2, tokens):
    whole = gpt2.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert "".join(pieces(gpt2, tokens)) == whole


def test_no_piece_has_half_a_character(gpt2):
    text = "奥斯陆 🙂 Осло"
    found = pieces(gpt2, gpt2(text)["input_ids"])
    assert "".join(found) == text and "" in found


@pytest.mark.parametrize(
    ("stops", "expected"),
    [(["o thr"], "one tw"), (["four", "wo"], "one t"), (["two four"], "one two three"), (["three!"], "one two three")],
)
def test_no_part_of_a_stop_string_is_sent(gpt2, stops, expected):
    assert "".join(pieces(gpt2, gpt2("one two three")["input_ids"], stops)) == expected


def test_a_sentencepiece_continuation_keeps_its_space():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    tokens = tokenizer("The house is red", add_special_tokens=False)["input_ids"]
    assert "".join(pieces(tokenizer, tokens[2:], before=tokens[:2])) == " is red"


@pytest.fixture(scope="module")
def byte_fallback():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("prompt", ["a奥斯", "奥🙂", "🙂🙂🙂", "a"])
def test_an_answer_in_bytes_may_follow_a_prompt_in_bytes(byte_fallback, prompt):
    for tokenizer in (byte_fallback, transformers.ByT5Tokenizer()):
        before, tokens = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, "陆a🙂"))
        assert "".join(pieces(tokenizer, tokens, before=before)) == "陆a🙂"


def test_a_bad_byte_spoils_no_text_that_has_been_sent(byte_fallback):
    tokens = [*"奥".encode(), 0xFF, 256, *"陆".encode()]
    assert "".join(pieces(byte_fallback, tokens)) == "奥\ufffda陆"
