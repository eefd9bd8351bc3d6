"""torch's dense layers, which on the CPU are quicker and ignore the number of threads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.backends import functions


class Dense(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return functions.linear(input, self.weight, self.bias)


class Output(Dense):
    """A last layer. Its bias is zero until the trainer sets it to the best constant."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # Only the gradient has a kernel of ours.
            return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
        return functions.layer_norm(input, self.weight, self.bias, self.eps)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return functions.dropout(input, self.p, True) if self.training else input
