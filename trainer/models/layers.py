"""torch's dense layers, which on the CPU are quicker and ignore the number of threads."""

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
        return functions.layer_norm(input, self.weight, self.bias, self.eps)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return functions.dropout(input, self.p, self.training)
