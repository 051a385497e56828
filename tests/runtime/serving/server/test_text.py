"""The streamed pieces add up to the text of all tokens."""

from hypothesis import given
from hypothesis import strategies as st
from servers import byte_tokenizer
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from codegen.runtime.serving.server.text import Detokenizer

BYTES = byte_tokenizer()


def pieces(tokenizer, tokens, stops=(), prompt=()):
    text = Detokenizer(tokenizer, stops, prompt)
    return [*(text.add(token) for token in tokens if not text.has_stopped), text.rest()]


def test_a_character_is_given_out_whole():
    assert pieces(BYTES, BYTES.encode("a世🙂")) == ["a", "", "", "世", "", "", "", "🙂", ""]


def test_invalid_bytes_do_not_hold_the_stream_up():
    assert pieces(BYTES, BYTES.encode("世")[1:2] * 5) == ["", "", "", "\ufffd", "\ufffd", "\ufffd" * 3]


@given(st.lists(st.sampled_from([1, *BYTES.encode("aé世🙂")]), max_size=30))
def test_any_bytes(tokens):
    assert "".join(pieces(BYTES, tokens)) == BYTES.decode(tokens, skip_special_tokens=True)


@given(st.text("ab世", max_size=12), st.text("ab世", min_size=1, max_size=3))
def test_no_part_of_a_stop_string_is_given_out(text, stop):
    assert "".join(pieces(BYTES, BYTES.encode(text), [stop])) == text.partition(stop)[0]


def test_a_decoder_that_drops_the_first_space():
    inner = Tokenizer(models.WordLevel({"<s>": 0, "▁one": 1, "▁two": 2}, "<s>"))
    inner.decoder = decoders.Metaspace()
    words = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")
    assert "".join(pieces(words, [1, 0, 2, 1])) == "one two one"
    assert "".join(pieces(words, [2, 1], prompt=[0, 1])) == " two one"
