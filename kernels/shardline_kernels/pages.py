"""The op that copies cache pages, in torch. That is one `memcpy` for each layer and head."""

from torch import Tensor


def copy_pages(source: Tensor, source_pages: Tensor, target: Tensor, target_pages: Tensor) -> None:
    for old, new in zip(source_pages.tolist(), target_pages.tolist(), strict=True):
        target[:, new] = source[:, old]  # Torch skips a copy of memory to itself.
