"""A squared-ReLU MLP against the built-in SwiGLU, over three seeds. From the repository's root:

baton -m experiment=quickstart model.mlp=null,examples.changed_mlp.SquaredReLU seed=0,1,2
"""

from torch import Tensor, nn

from baton.config.schema import ModelConfig


class SquaredReLU(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = 3 * config.mlp_dim // 2  # as many weights as SwiGLU's three matrices have
        self.up = nn.Linear(config.dim, width, bias=False)
        self.down = nn.Linear(width, config.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x).relu().square())
