"""A command's output as text, in bounded memory."""

KEPT_BYTES = 16 << 20


class Transcript:
    """Past its limit the middle goes, as a marker opens the output and a verdict closes it."""

    def __init__(self, limit: int = KEPT_BYTES) -> None:
        self._half = limit // 2
        self._head = bytearray()
        self._tail = bytearray()
        self.omitted = 0

    def add(self, data: bytes) -> None:
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = max(0, len(self._tail) - self._half)
        del self._tail[:excess]
        self.omitted += excess

    def __str__(self) -> str:
        gap = f"\n[{self.omitted} bytes were left out]\n" if self.omitted else ""
        return (self._head + gap.encode() + self._tail).decode(errors="replace")
