"""Property tests for a model's tokenizer: python tokenizer_property_test.py [MODEL.gguf]"""

import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from llama_cffi import Tokenizer, testing

tokenizer = Tokenizer(sys.argv[1] if len(sys.argv) > 1 else None)


@settings(deadline=None, derandomize=True)
@given(testing.representable_text(tokenizer), st.data())
def test_text_survives_being_streamed_in_bursts(text: str, data: st.DataObject) -> None:
    decoder = tokenizer.decoder()
    received = ""
    for burst in data.draw(testing.chunkings(tokenizer.encode(text))):
        received += "".join(map(decoder.push, burst))
        assert text.startswith(received)
    assert received + decoder.flush() == text


test_text_survives_being_streamed_in_bursts()
testing.check_round_trip(tokenizer)
testing.check_incremental(tokenizer)
print("All properties hold for the text that this vocabulary can represent.")

# On unrestricted text, the same check finds what the vocabulary loses.
try:
    testing.check_round_trip(tokenizer, testing.awkward_text(tokenizer))
except testing.CheckFailedError as failure:
    print(f"A loss: {failure}")
