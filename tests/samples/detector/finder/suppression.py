import torch
from finder.network import SIDE


def peaks(heat):
    """Non-maximum suppression, in Python."""
    heat, found = heat.clone(), []
    while (score := heat.max().item()) > 0.6:
        label, y, x = (heat == heat.max()).nonzero()[0].tolist()
        left, top = x - SIDE // 2, y - SIDE // 2
        found.append([left, top, left + SIDE, top + SIDE, score, label])
        heat[:, max(y - SIDE, 0) : y + SIDE, max(x - SIDE, 0) : x + SIDE] = 0
    table = torch.tensor(found).reshape(-1, 6)
    return {"boxes": table[:, :4], "scores": table[:, 4], "labels": table[:, 5].long()}
