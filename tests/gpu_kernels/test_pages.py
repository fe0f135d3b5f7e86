import pytest
import torch

from shardline_kernels import gpu

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("heads", "head_size"), [(3, 8), (1, 80), (0, 16)])
def test_pages_go_to_their_slots_in_host_memory_and_back(kind, heads, head_size, device):
    def cache(*shape):
        return torch.randint(256, (*shape, 2, 16, head_size * kind.itemsize), dtype=torch.uint8)

    def copy(source, old, target, new):
        old, new = (torch.tensor(each, dtype=torch.int32, device=device) for each in (old, new))
        gpu.copy_pages(source.view(kind), old, target.view(kind), new)
        return pages.cpu().clone()  # which waits for the copy

    pages, by_head = cache(4, 5, heads).to(device), cache(heads, 4, 7)
    slots = (by_head.pin_memory() if pages.is_cuda else by_head).movedim(0, 2)
    expected = slots.clone()
    before = copy(pages, [4, 0, 2], slots, [1, 6, 3])
    expected[:, [1, 6, 3]] = before[:, [4, 0, 2]]
    assert torch.equal(slots, expected)

    before[:, [3, 1]] = expected[:, [6, 5]]
    assert torch.equal(copy(slots, [6, 5], pages, [3, 1]), before)
    assert torch.equal(copy(slots, [], pages, []), before)
