"""An operator fails, and says why."""

import pytest
import torch

tensor = torch.ones(3).to("npu")
pytest.raises(RuntimeError, lambda: (tensor + 1).cpu()).match("the simulator runs no operators")
print("done")
