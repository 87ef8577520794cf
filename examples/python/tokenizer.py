"""The actor that the `call_python` example calls."""

import ray


@ray.remote
class Tokenizer:
    def __init__(self, words: list[str]) -> None:
        self.ids = {word: index for index, word in enumerate(words)}

    def encode(self, text: str) -> list[int]:
        return [self.ids[word] for word in text.split()]

    def pack(self, text: str) -> bytes:
        return bytes(self.encode(text))
