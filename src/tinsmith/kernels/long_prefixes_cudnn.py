"""The attention to `long_prefixes`, by cuDNN. The kernels of `tree_attention_triton` add that to all later keys.

Torch's public attention does not return the log-sum-exp that joins the two parts. So this calls the operators beneath
it, as torch's own context parallelism does. Those take [1, heads, tokens, head_dim], and logarithms in base e.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tinsmith.batching.forest import Forest
from tinsmith.kernels import upload
from tinsmith.kernels.long_prefixes import LongPrefix

if TYPE_CHECKING:
    from tinsmith.kernels.long_prefixes_triton import PrefixSums

LN_2 = math.log(2)


def takes(q: Tensor, k: Tensor) -> bool:
    """Whether cuDNN is the way for such queries and keys. It is known to be faster only on Hopper."""
    from tinsmith.kernels.tiles import is_hopper

    if not q.is_cuda or not is_hopper(q.device):
        return False
    # Torch says no to some sizes only if they need a gradient.
    queries, keys = (_by_head(x).detach().requires_grad_() for x in (q, k))
    no_mask_or_dropout = None, 0.0, False
    parameters = torch.backends.cuda.SDPAParams(queries, keys, keys, *no_mask_or_dropout, True)
    return torch.backends.cuda.can_use_cudnn_attention(parameters)


class PrefixAttention:
    """The long prefixes of one batch, on its device. Tensors are shaped as for `tree_attention`.

    `lse` is [heads, at least rows after the stem], in base 2.
    """

    def __init__(self, forest: Forest, prefixes: Sequence[LongPrefix], device: torch.device) -> None:
        path_ends = forest.own_tokens[[prefix.last_row for prefix in prefixes]] + 1
        paths = [forest.paths[end - prefix.length : end] for prefix, end in zip(prefixes, path_ends, strict=True)]
        key_rows = np.unique(np.concatenate(paths))
        places = np.full(len(forest.positions), -1, np.int32)
        places[key_rows] = np.arange(len(key_rows))
        self._prefixes = prefixes
        self._stem = forest.stem
        self._paths = [upload(path, device) for path in paths]
        """Each prefix's rows."""
        self._key_count = len(key_rows)
        self._places = upload(places, device)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor) -> None:
        """Write the `output` and `lse` that the rows after a long prefix would have if they saw nothing else."""
        for rows, keys, values, _ in self._chunks(k, v):
            own_output, own_lse = _attend(_by_head(q[rows]), keys, values)
            _by_head(output[rows]).copy_(own_output)
            torch.div(own_lse.view(len(lse), -1), LN_2, out=lse[:, rows])

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor, grad: Tensor
    ) -> tuple[Tensor, "PrefixSums"]:
        """The prefixes' part of the gradients. That of the queries is written only in the rows after a prefix.

        `output` and `lse` are those of the whole attention.
        """
        from tinsmith.kernels.long_prefixes_triton import add_to_sums, empty_sums

        grad_q = torch.empty_like(q)
        sums = empty_sums(self._places, self._key_count, k)
        for rows, keys, values, path in self._chunks(k, v):
            own_grad, queries, own_output = (_by_head(x[rows]) for x in (grad, q, output))
            own_lse = (lse[:, rows] * LN_2).view(1, len(lse), -1, 1)
            of_queries, of_keys, of_values = _attend_backward(own_grad, queries, keys, values, own_output, own_lse)
            _by_head(grad_q[rows]).copy_(of_queries)
            add_to_sums(sums, path, _by_token(of_keys), _by_token(of_values))
        return grad_q, sums

    def _chunks(self, k: Tensor, v: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """For each call: its rows of the queries, its keys and values, and their rows."""
        for prefix, path in zip(self._prefixes, self._paths, strict=True):
            keys = _by_head(k[path])
            values = _by_head(v[path])
            for rows in prefix.chunks():
                yield slice(rows.start - self._stem, rows.stop - self._stem), keys, values, path


def _by_head(x: Tensor) -> Tensor:
    return x[None].transpose(1, 2)


def _by_token(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    output, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, compute_log_sumexp=True)
    return output, lse


def _attend_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    unread = q.new_empty((), dtype=torch.int64)
    no_dropout = dict(philox_seed=unread, philox_offset=unread, dropout_p=0.0)
    no_mask = dict(attn_bias=None, is_causal=False)
    one_sequence = dict(cum_seq_q=None, cum_seq_k=None, max_q=q.shape[2], max_k=k.shape[2])
    backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
    return backward(grad, q, k, v, output, lse, **no_dropout, **no_mask, **one_sequence)
