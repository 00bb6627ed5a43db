"""The call that makes one of crosstrain's optimizers in each framework.

A class that is named without a module is one that the target's template defines.
"""

from crosstrain.study.optimizers import Adam, AdamW, Optimizer, Rmsprop, Sgd


def _call(function: str, *arguments: str, **options: object) -> str:
    """Options that are None are left to the framework's default."""
    named = (f"{key}={value!r}" for key, value in options.items() if value is not None)
    return f"{function}({', '.join([*arguments, *named])})"


def _momentum(optimizer: Sgd | Rmsprop, nesterov: str = "nesterov") -> dict[str, object]:
    if not optimizer.momentum:
        return {}
    return {"momentum": optimizer.momentum, nesterov: optimizer.nesterov or None}


def _betas(adam: Adam | AdamW, first: str, second: str) -> dict[str, object]:
    return (
        {} if (adam.beta1, adam.beta2) == (0.9, 0.999) else {first: adam.beta1, second: adam.beta2}
    )


def _epsilon(optimizer: Adam | AdamW | Rmsprop) -> float | None:
    """PyTorch, Paddle and Optax share crosstrain's default."""
    return None if optimizer.epsilon == 1e-8 else optimizer.epsilon


def for_torch(optimizer: Optimizer, parameters: str) -> str:
    options: dict[str, object]
    if isinstance(optimizer, Sgd | Rmsprop):
        name, options = (
            "SGD",
            _momentum(optimizer) | {"weight_decay": optimizer.weight_decay or None},
        )
        if isinstance(optimizer, Rmsprop):
            name, options = (
                "RMSprop",
                {"alpha": optimizer.rho, "eps": _epsilon(optimizer)} | options,
            )
    else:
        betas = tuple(_betas(optimizer, "first", "second").values())
        name, options = "Adam", {"betas": betas or None, "eps": _epsilon(optimizer)}
        if isinstance(optimizer, AdamW):
            name, options = "AdamW", options | {"weight_decay": optimizer.weight_decay}
    return _call(f"torch.optim.{name}", parameters, lr=optimizer.lr, **options)


def for_paddle(optimizer: Optimizer, parameters: str) -> str:
    given = (repr(optimizer.lr), f"parameters={parameters}")
    if isinstance(optimizer, Rmsprop):
        own = {"rho", "epsilon", "momentum", "weight_decay"}
        return _call("RMSprop", *given, **optimizer.model_dump(include=own))
    if isinstance(optimizer, Sgd):
        name, options = (
            "Momentum" if optimizer.momentum else "SGD",
            _momentum(optimizer, "use_nesterov"),
        )
        options["weight_decay"] = optimizer.weight_decay or None
    else:
        name, options = (
            "Adam",
            _betas(optimizer, "beta1", "beta2") | {"epsilon": _epsilon(optimizer)},
        )
        if isinstance(optimizer, AdamW):
            name, options = "AdamW", options | {"weight_decay": optimizer.weight_decay}
    return _call(f"paddle.optimizer.{name}", *given, **options)


def for_keras(optimizer: Optimizer) -> str:
    rate = repr(optimizer.lr)
    if isinstance(optimizer, Adam | AdamW):
        betas, decay = _betas(optimizer, "beta_1", "beta_2"), optimizer.decay or None
        return _call("Adam", rate, **betas, epsilon=optimizer.epsilon, weight_decay=decay)
    momentum, decay = _momentum(optimizer), optimizer.weight_decay or None
    if isinstance(optimizer, Rmsprop):
        return _call(
            "RMSprop", rate, rho=optimizer.rho, epsilon=optimizer.epsilon, **momentum, l2=decay
        )
    if momentum and (decay or optimizer.schedule):
        return _call("SGD", rate, **momentum, l2=decay)
    return _call("keras.optimizers.SGD", rate, **momentum, weight_decay=decay)


def for_optax(optimizer: Optimizer, rate: str) -> list[str]:
    """List the links of a chain."""
    if isinstance(optimizer, Adam | AdamW):
        options = _betas(optimizer, "b1", "b2") | {"eps": _epsilon(optimizer)}
        if optimizer.decay:
            return [_call("optax.adamw", rate, **options, weight_decay=optimizer.decay)]
        return [_call("optax.adam", rate, **options)]
    links = (
        [f"optax.add_decayed_weights({optimizer.weight_decay})"] if optimizer.weight_decay else []
    )
    if isinstance(optimizer, Rmsprop):
        # optax.rmsprop keeps the learning rate inside its momentum.
        rho, epsilon = optimizer.rho, optimizer.epsilon
        links.append(_call("optax.scale_by_rms", decay=rho, eps=epsilon, eps_in_sqrt=False))
    return [*links, _call("optax.sgd", rate, **_momentum(optimizer))]
