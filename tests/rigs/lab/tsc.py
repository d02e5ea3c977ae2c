"""The rate of the host's time-stamp counter, which QEMU passes through to an emulated CPU."""

import ctypes
import mmap
import time

# rdtsc; shl rdx, 32; or rax, rdx; ret
_READ_TSC = bytes.fromhex("0f31 48c1e220 4809d0 c3")


def tsc_khz() -> int:
    """Measure it here: on a busy host the lab's kernel gets it wrong, or hangs in trying."""
    with mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_WRITE | mmap.PROT_EXEC) as code:
        code.write(_READ_TSC)
        address = ctypes.addressof(ctypes.c_char.from_buffer(code))
        read_tsc = ctypes.CFUNCTYPE(ctypes.c_uint64)(address)

        def sample() -> tuple[int, int]:
            """Nanoseconds and ticks at one instant: the least disturbed of a few readings."""
            tries = [(time.monotonic_ns(), read_tsc(), time.monotonic_ns()) for _ in range(20)]
            nanoseconds, ticks, _ = min(tries, key=lambda reading: reading[2] - reading[0])
            return nanoseconds, ticks

        start_time, start_ticks = sample()
        time.sleep(0.1)
        end_time, end_ticks = sample()
    return round((end_ticks - start_ticks) * 1e6 / (end_time - start_time))
