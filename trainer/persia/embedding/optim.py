"""The tables' optimizers. Their formulas are those of `jagline.embeddings.optimizers`."""

import math
from abc import ABC, abstractmethod

from jagline.configs.common.errors import UserError
from jagline.configs.tables import OptimizerSpec


class Optimizer(ABC):
    """The base class of the tables' optimizers."""

    lr: float
    weight_decay: float

    @abstractmethod
    def spec(self) -> OptimizerSpec: ...

    def apply(self) -> None:
        """Only checks the settings. `TrainCtx` reads the optimizer itself, so there is nothing to send."""
        self.spec()

    def _require_defaults(self, **defaults: float) -> None:
        for name, default in defaults.items():
            value = getattr(self, name)
            if value != default:
                raise UserError(
                    f"{type(self).__name__}({name}={value}) is not supported for tables. Leave {name} at {default}."
                )

    def _require_not_negative(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if not 0 <= value < math.inf:
                raise UserError(f"{type(self).__name__}'s {name} is {value}. Give a finite number of 0 or more.")


class SGD(Optimizer):
    """Stochastic gradient descent for the tables.

    Args:
        lr: The learning rate.
        momentum: Must be 0.
        weight_decay: Each step first shrinks the rows that it uses by `lr * weight_decay`.
    """

    def __init__(self, lr: float, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        self.lr = lr
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.spec()

    def spec(self) -> OptimizerSpec:
        self._require_defaults(momentum=0)
        self._require_not_negative("lr", "weight_decay")
        return OptimizerSpec("sgd", self.lr)


class Adagrad(Optimizer):
    """Adagrad for the tables. As in FBGEMM, the accumulator includes the current gradient.

    Args:
        lr: The learning rate.
        initial_accumulator_value: The accumulator of a new row.
        weight_decay: Must be 0.
        g_square_momentum: Must be 1.
        eps: Added to the accumulator's square root.
        vectorwise_shared: Whether a row has one accumulator, instead of one for each weight.
    """

    def __init__(
        self,
        lr: float = 1e-2,
        initial_accumulator_value: float = 1e-2,
        weight_decay: float = 0,
        g_square_momentum: float = 1,
        eps: float = 1e-10,
        vectorwise_shared: bool = False,
    ) -> None:
        self.lr = lr
        self.initial_accumulator_value = initial_accumulator_value
        self.weight_decay = weight_decay
        self.g_square_momentum = g_square_momentum
        self.eps = eps
        self.vectorwise_shared = vectorwise_shared
        self.spec()

    def spec(self) -> OptimizerSpec:
        self._require_defaults(weight_decay=0, g_square_momentum=1)
        self._require_not_negative("lr", "initial_accumulator_value", "eps")
        if not self.eps and not self.initial_accumulator_value:
            raise UserError("Adagrad would divide by zero. Raise eps or initial_accumulator_value above 0.")
        return OptimizerSpec(
            "rowwise_adagrad" if self.vectorwise_shared else "adagrad",
            self.lr,
            self.eps,
            initial_accumulator=self.initial_accumulator_value,
        )


class Adam(Optimizer):
    """Adam for the tables. Like `torch.optim.SparseAdam`, it updates only the rows that a step uses.

    Args:
        lr: The learning rate.
        betas: The decay rates of the mean and of the variance.
        weight_decay: Must be 0.
        eps: Added to the variance's square root.
    """

    def __init__(
        self, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), weight_decay: float = 0, eps: float = 1e-8
    ) -> None:
        self.lr = lr
        self.betas = betas
        self.weight_decay = weight_decay
        self.eps = eps
        self.spec()

    def spec(self) -> OptimizerSpec:
        self._require_defaults(weight_decay=0)
        self._require_not_negative("lr")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise UserError(f"Adam's betas are {self.betas}. Give two numbers from 0 to below 1.")
        if not self.eps > 0:
            raise UserError(f"Adam's eps is {self.eps}, so it would divide by zero. Give a number above 0.")
        return OptimizerSpec("adam", self.lr, self.eps, *self.betas)
