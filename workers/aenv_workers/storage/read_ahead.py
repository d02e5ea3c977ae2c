"""Guessing which chunks of a layer will be read next."""

_STREAMS = 32  # that may run through one layer at once
_PATIENCE = 2  # neighbours in a row, which scattered reads seldom are
_MAX_WINDOW = 32  # 8 MiB


class ReadAhead:
    """The longer a stream of reads has run, the further ahead of it we fetch."""

    def __init__(self, chunks: int) -> None:
        self._chunks = chunks
        self._streams: dict[int, tuple[int, int]] = {}
        """By the chunk that it read last: its length, and where our fetching for it has got to."""

    def after(self, index: int) -> range | None:
        if index in self._streams:
            return None
        length, fetched_to = self._streams.pop(index - 1, (0, 0))
        start, window = max(fetched_to, index + 1), min(2 * length, _MAX_WINDOW)
        ahead = None
        if length >= _PATIENCE and start - index <= window // 2:  # in batches, to share requests
            ahead = range(start, min(index + 1 + window, self._chunks))
        self._streams[index] = length + 1, ahead.stop if ahead else start
        if len(self._streams) > _STREAMS:
            del self._streams[next(iter(self._streams))]
        return ahead
