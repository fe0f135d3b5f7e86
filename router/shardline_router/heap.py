"""Gives the system back what a burst of requests took. Left alone, glibc would keep most of it."""

import ctypes
import gc

import psutil

_M_MMAP_THRESHOLD = -3  # from malloc.h
_OWN_MAPPING = 1 << 20  # Unless this is fixed, glibc raises it to the largest block yet freed.
_WORTH_A_PAUSE = 32 << 20


class Heap:
    def __init__(self) -> None:
        self._libc, self._process = ctypes.CDLL(None), psutil.Process()
        self._libc.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING)
        # What no call accounted for after the last trim, and after the last with no call open.
        self._slack = self._idle_slack = self._resident()

    def trim_if_grown(self, claimed: int) -> None:
        usual = self._slack if claimed else self._idle_slack
        if self._resident() - claimed > usual + _WORTH_A_PAUSE:
            gc.collect()  # A traceback's frames make cycles, which may hold a whole body.
            self._libc.malloc_trim(0)
            self._slack = self._resident() - claimed
            if not claimed:
                self._idle_slack = self._slack

    def _resident(self) -> int:
        return self._process.memory_info().rss
