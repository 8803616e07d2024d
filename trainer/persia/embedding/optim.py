"""The tables' optimizers. Their formulas are those of `jagline.embeddings.optimizers`."""

import math
from abc import ABC, abstractmethod

from jagline.configs.common.errors import UserError
from jagline.configs.tables import OptimizerSpec


class Optimizer(ABC):
    lr: float
    weight_decay: float

    @abstractmethod
    def spec(self) -> OptimizerSpec: ...

    def apply(self) -> None:
        """Nothing to send anywhere: `TrainCtx` reads the optimizer when it is entered."""
        self.spec()

    def _only(self, **defaults: float) -> None:
        for name, default in defaults.items():
            if (value := getattr(self, name)) != default:
                raise UserError(
                    f"{type(self).__name__}({name}={value}) is not supported for tables. Leave {name} at {default}."
                )

    def _not_negative(self, *names: str) -> None:
        for name in names:
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise UserError(f"{type(self).__name__}'s {name} is {value}. Give a finite number of 0 or more.")


class SGD(Optimizer):
    def __init__(self, lr: float, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        self.lr = lr
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.spec()

    def spec(self) -> OptimizerSpec:
        self._only(momentum=0)
        self._not_negative("lr", "weight_decay")
        return OptimizerSpec("sgd", self.lr)


class Adagrad(Optimizer):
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
        self._only(weight_decay=0, g_square_momentum=1)
        self._not_negative("lr", "initial_accumulator_value", "eps")
        if not self.eps and not self.initial_accumulator_value:
            raise UserError("Adagrad would divide by zero. Raise eps or initial_accumulator_value above 0.")
        return OptimizerSpec(
            "rowwise_adagrad" if self.vectorwise_shared else "adagrad",
            self.lr,
            self.eps,
            initial_accumulator=self.initial_accumulator_value,
        )


class Adam(Optimizer):
    def __init__(
        self, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), weight_decay: float = 0, eps: float = 1e-8
    ) -> None:
        self.lr = lr
        self.betas = betas
        self.weight_decay = weight_decay
        self.eps = eps
        self.spec()

    def spec(self) -> OptimizerSpec:
        self._only(weight_decay=0)
        self._not_negative("lr")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise UserError(f"Adam's betas are {self.betas}. Give two numbers from 0 to below 1.")
        if not self.eps > 0:
            raise UserError(f"Adam's eps is {self.eps}, so it would divide by zero. Give a number above 0.")
        return OptimizerSpec("adam", self.lr, self.eps, *self.betas)
