"""RayS, line by line from Algorithms 2 and 3 of Chen and Gu 2020, over a batch. No library has the authors' code."""

import math

import torch
from torch import Tensor, nn


@torch.no_grad()
def rays(model: nn.Module, x: Tensor, y: Tensor, queries: int) -> Tensor:
    size, everyone = x[0].numel(), torch.arange(len(x), device=x.device)
    best, radius, spent = torch.ones_like(x).flatten(1), x.new_full((len(x),), math.inf), torch.zeros_like(y)

    def point(rows: Tensor, signs: Tensor, length: Tensor) -> Tensor:
        return (x[rows] + (length[:, None] * signs / size**0.5).view(-1, *x.shape[1:])).clamp(0, 1)

    def fools(rows: Tensor, signs: Tensor, length: Tensor) -> Tensor:
        spent[rows] += 1
        return model(point(rows, signs, length)).argmax(1) != y[rows]

    def try_signs(rows: Tensor, signs: Tensor) -> None:
        end = radius[rows].clamp_max(size**0.5)
        better = fools(rows, signs, end)
        rows, signs, end = rows[better], signs[better], end[better]
        start = torch.zeros_like(end)
        while len(wide := ((end - start > 1e-3) & (spent[rows] < queries)).nonzero()[:, 0]):
            middle = (start[wide] + end[wide]) / 2
            fooled = fools(rows[wide], signs[wide], middle)
            end[wide[fooled]], start[wide[~fooled]] = middle[fooled], middle[~fooled]
        best[rows], radius[rows] = signs, end

    attacked = everyone[model(x).argmax(1) == y]
    try_signs(attacked, best[attacked])
    level = block = 0
    while len(rows := attacked[spent[attacked] < queries]):
        width, signs = math.ceil(size / 2**level), best[rows]
        signs[:, block * width : (block + 1) * width] *= -1
        try_signs(rows, signs)
        level, block = (level + 1, 0) if (block + 1) * width >= size else (level, block + 1)
    return point(everyone, best, radius.nan_to_num(0, 0))
