from unittest.mock import Mock

import pytest
import torch

from recbole_h2o.runtime import allocator


@pytest.mark.parametrize(
    "width, free, expected",
    [(9, [9, 9, 9], [True] * 3 + [False]), (9, [9, 0, 9], [True, False, False]), (1, [9, 9, 9], [])],
)
def test_large_blocks_are_reused_only_while_memory_is_free(width, free, expected, monkeypatch):
    libc, left = Mock(), iter(free)
    monkeypatch.setattr(allocator, "LIBC", libc)
    monkeypatch.setattr(allocator, "_MAX_MMAP_THRESHOLD", 100)
    monkeypatch.setattr(allocator, "get_free_bytes", lambda device: next(left) * 2**40)
    monkeypatch.setattr(allocator.psutil, "virtual_memory", lambda: Mock(available=2**50))
    assert list(allocator.LargeBlockReuse(torch.nn.Linear(width, width)).wrap_steps("abcd")) == list("abcd")
    limits = [call.args[1] for call in libc.mallopt.call_args_list if call.args[0] == allocator._M_MMAP_MAX]
    assert [limit == 0 for limit in limits] == expected
