"""Small models that break naive hooks. Each takes a tensor of shape [batch, 5, 6]."""

from dataclasses import dataclass

import torch
from torch import nn

from support import mlp


@dataclass
class Result:
    ids: torch.Tensor
    hidden: torch.Tensor


class Returns(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.fc = nn.Linear(6, 6)
        self.pack = pack

    def forward(self, ids=None, x=None):
        return self.pack(torch.arange(3), self.fc(x).tanh())


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = Returns(lambda ids, y: (None, ids, [y]))
        self.b = Returns(lambda ids, y: {"ids": ids, "y": y})
        self.c = Returns(Result)

    def forward(self, x):
        x = self.a(torch.arange(2), x)[2][0]
        return self.c(x=self.b(x=x)["y"]).hidden


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = self.again = nn.Linear(6, 6)
        self.tied = nn.Linear(6, 6, bias=False)
        self.tied.weight = self.block.weight

    def forward(self, x):
        x = x + self.block(x)
        return self.tied(x + self.again(x.sin()))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(6, 3, bias=False)
        self.up_proj = nn.Parameter(torch.randn(3, 6, 8))
        self.down_proj = nn.Parameter(torch.randn(3, 8, 6))

    def forward(self, x):
        hidden = torch.einsum("bth,ehf->btef", x, self.up_proj).relu()
        return torch.einsum("btef,efh,bte->bth", hidden, self.down_proj, self.router(x).softmax(-1))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, dropout=0.1)
        self.rnn = nn.LSTM(6, 4)

    def forward(self, x):
        return self.rnn(x + self.attention(x, x, x)[0])[0]


class FirstHalf(nn.Module):
    def forward(self, x):
        return (x * 2)[..., :3]


class InPlaceAfterReuse(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 6)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        hidden = self.fc(x)
        return hidden * 3 + self.act(hidden)


class ViewOfInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.flatten = nn.Flatten(0, 1)

    def forward(self, x):
        return self.flatten(x).sin().sum() + x.cos()


class UnusedOutput(nn.Module):
    def forward(self, x):
        return x.sin(), x.cos()


class First(nn.Module):
    def forward(self, pair):
        return pair[0] * 2


class Pooler(nn.Module):
    def forward(self, x):
        return x[:, 0]


class WrittenAfterwards(nn.Module):
    """Writes to a tensor that layers have passed through or viewed."""

    def __init__(self):
        super().__init__()
        self.fc, self.pool, self.drop = nn.Linear(6, 6), Pooler(), nn.Dropout(0)

    def forward(self, x):
        hidden = self.drop(self.fc(x).sin())
        pooled = self.pool(hidden).sum()
        hidden += x
        return hidden * 10 + pooled


def frozen():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 2))
    model[0].requires_grad_(False)
    model[3].requires_grad_(False)
    return model


MODELS = {
    "in-place activation": mlp,
    "containers": Containers,
    "shared and tied": Shared,
    "fused experts": lambda: nn.Sequential(nn.Linear(6, 6), Experts()),
    "attention and lstm": lambda: nn.Sequential(nn.Linear(6, 6), Attention()),
    "partial view written in place": lambda: nn.Sequential(
        nn.Linear(6, 6), FirstHalf(), nn.ReLU(inplace=True), nn.Linear(3, 2)
    ),
    "in place after reuse": InPlaceAfterReuse,
    "view of the input": lambda: nn.Sequential(nn.Linear(6, 6), ViewOfInput()),
    "unused output": lambda: nn.Sequential(nn.Linear(6, 6), UnusedOutput(), First()),
    "written afterwards": WrittenAfterwards,
    "frozen": frozen,
    "convolution": lambda: nn.Sequential(
        nn.Conv1d(5, 4, 3, bias=False), nn.BatchNorm1d(4), nn.Identity(), nn.Dropout(0.3)
    ),
}
