"""A Flax model of either kind, as one object whose state is in named `nnx.Variable`s."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np
from flax import errors, linen, nnx, traverse_util
from flax.nnx.tracers import TraceState

from crosstrain.errors import CrosstrainError
from crosstrain.importers.flax.recognising import PATH, scope_of

_MODES = {
    **dict.fromkeys(("train", "training", "is_training"), True),
    **dict.fromkeys(("deterministic", "use_running_average"), False),
}
"""The names by which a model is told its mode, with their values in training."""


class Identity(nnx.Module):
    """A study ends typed layers with this, to trace a loss that is written in JAX."""

    def __call__(self, x: Any) -> Any:
        return x


class Attribute(NamedTuple):
    """A place where a pass has left an array, outside any variable."""

    name: str
    owner: dict[str, Any]
    key: str
    before: Any


class Model(ABC):
    def __init__(self, module: Any, seed: int) -> None:
        self.module, self.seed = module, seed
        self._keys = nnx.RngStream(seed, tag="default")
        self.variables: dict[str, Any] = {}
        """Every variable that holds an array, but for those of the random generators."""
        self.generators: list[Any] = [self._keys.key, self._keys.count]

    @abstractmethod
    def __call__(self, args: Sequence[Any], named: Mapping[str, Any], training: bool) -> Any: ...

    @abstractmethod
    def scoped(self) -> AbstractContextManager[object]:
        """Make each module name itself in the jaxpr."""

    @abstractmethod
    def state(self) -> dict[Any, Any]:
        """Give the variables in the tree that the model's own code would save and load."""

    def find_variables(self) -> None:  # noqa: B027
        """Look for those that a first call has added."""

    def arrays(self) -> dict[Any, Any]:
        return jax.tree.map(lambda x: x.get_raw_value(), self.state(), is_leaf=_is_variable)

    def modules(self) -> dict[str, Any]:
        """List the modules that last from one pass to the next."""
        return {}

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Let a transformation put tracers into the model itself, and take them out afterwards.

        A copy, as `nnx.merge` makes, would hide what a pass does to the model's attributes.
        """
        held = [(x, x.get_raw_value()) for x in (*self.variables.values(), *self.generators)]
        self._attributes = [(path, vars(e), dict(vars(e))) for path, e in self.modules().items()]
        with patch.object(TraceState, "is_valid", lambda _: True):
            try:
                yield
            finally:
                for variable, value in held:
                    variable.set_raw_value(value)
                for _, owner, key, before in self.traced_attributes():
                    if before is None and isinstance(owner[key], nnx.Variable):
                        del owner[key]
                    else:
                        owner[key] = before

    def traced_attributes(self) -> list[Attribute]:
        """List the attributes in which the pass that it is lent to has left tracers."""
        return [
            Attribute(f"{path}.{key}".lstrip("."), owner, key, before.get(key))
            for path, owner, before in self._attributes
            for key, value in owner.items()
            if value is not before.get(key)
            and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))
        ]

    def _further(self, args: Sequence[Any], named: Mapping[str, Any], training: bool) -> Any:
        """Add the arguments by which `__call__` asks for its mode, or for random numbers."""
        own = list(inspect.signature(self.module.__call__).parameters.values())[len(args) :]
        found: dict[str, Any] = {}
        for each in (each for each in own if each.name not in named):
            if each.name in _MODES:
                found[each.name] = _MODES[each.name] == training
            elif each.name == "rngs":
                found[each.name] = nnx.Rngs(self._keys())
            elif each.name == "rng" or (each.name == "key" and each.default is each.empty):
                found[each.name] = self._keys()
        return found | dict(named)


class Nnx(Model):
    def __init__(self, module: Any, seed: int) -> None:
        super().__init__(module, seed)
        self.find_variables()

    def find_variables(self) -> None:
        found = {name: x for name, x in self.nodes().items() if isinstance(x, nnx.Variable)}
        self.generators[2:] = [x for x in found.values() if isinstance(x, nnx.RngState)]
        self.variables = {
            name: x
            for name, x in found.items()
            if isinstance(x.get_raw_value(), jax.Array | np.ndarray | float | int)
            and not isinstance(x, nnx.RngState | nnx.Intermediate)
        }

    def nodes(self) -> dict[str, Any]:
        return {".".join(map(str, path)): each for path, each in nnx.iter_graph(self.module)}

    def modules(self) -> dict[str, Any]:
        return {path: each for path, each in self.nodes().items() if isinstance(each, nnx.Module)}

    def __call__(self, args: Sequence[Any], named: Mapping[str, Any], training: bool) -> Any:
        for each in self.modules().values():
            own = (name for name in _MODES if isinstance(vars(each).get(name), bool))
            vars(each).update({name: training for name in own if _MODES[name]})
        # An attribute may hide the method.
        kind = type(self.module)
        (kind.train if training else kind.eval)(self.module)
        return self.module(*args, **self._further(args, named, training))

    @contextmanager
    def scoped(self) -> Iterator[None]:
        modules = self.modules()
        bases = {base for each in modules.values() for base in type(each).__mro__}
        with ExitStack() as stack:
            for base in (each for each in bases if "__call__" in vars(each)):
                stack.enter_context(patch.object(base, "__call__", _in_scope(base.__call__)))
            for path, each in modules.items():
                vars(each)[PATH] = path
                stack.callback(vars(each).pop, PATH, None)
            yield

    def state(self) -> dict[Any, Any]:
        own = set(map(id, self.variables.values()))
        paths = {tuple(map(str, e)): x for e, x in nnx.iter_graph(self.module) if id(x) in own}
        return traverse_util.unflatten_dict(paths)


class Linen(Model):
    """Its first call makes its variables, unless `bind` has given it some."""

    def __init__(self, module: Any, seed: int) -> None:
        module, given = module.unbind() if module.scope else (module, None)
        super().__init__(module, seed)
        self._paths: dict[tuple[str, ...], Any] | None = None
        if given is not None:
            self._keep(given)

    def __call__(self, args: Sequence[Any], named: Mapping[str, Any], training: bool) -> Any:
        if self._paths is None:
            self._initialise(args, named)
        module, given = self._in_mode(args, named, training)
        tree = self.arrays()
        # A stream that is not given falls back on `params`.
        keys = {name: self._keys() for name in ("params", "dropout")[: 1 + training]}
        apply = partial(module.apply, tree, *args, **given, rngs=keys)
        mutable = [name for name in tree if name != "params"]
        try:
            y, changed = apply(mutable=mutable if training else [])
        except errors.ModifyScopeVariableError:
            y, changed = apply(mutable=mutable)
        for path, value in traverse_util.flatten_dict(changed).items():
            if self._paths and path in self._paths:
                self._paths[path].set_raw_value(value)
        return y

    def _in_mode(self, args: Sequence[Any], named: Mapping[str, Any], training: bool) -> Any:
        """A module that has a field and an optional argument of one name takes just one of them."""
        given, fields = self._further(args, named, training), {}
        own = inspect.signature(self.module.__call__).parameters
        for name in _MODES.keys() & self.module.__dataclass_fields__.keys():
            if name not in given or getattr(self.module, name) is not None:
                fields[name] = _MODES[name] == training
                if name in given and own[name].default is None:
                    del given[name]
        return self.module.clone(**fields), given

    def _initialise(self, args: Sequence[Any], named: Mapping[str, Any]) -> None:
        def made(training: bool) -> dict[tuple[str, ...], Any]:
            module, given = self._in_mode(args, named, training)
            keys = {"params": jax.random.key(self.seed), "dropout": jax.random.key(0)}
            return traverse_util.flatten_dict(module.init(keys, *args, **given))

        # An auxiliary head is made only in training.
        found = made(False)
        with self.lent():
            has_more = jax.eval_shape(partial(made, True)).keys() - found.keys()
        self._keep(traverse_util.unflatten_dict(made(True) | found if has_more else found))

    def _keep(self, tree: Mapping[str, Any]) -> None:
        self._paths = {}
        for path, value in traverse_util.flatten_dict(linen.meta.unbox(tree)).items():
            # What a module sows is a tuple, and no state.
            if not isinstance(value, tuple):
                name, kind = ".".join(path[1:]), nnx.Param if path[0] == "params" else nnx.Variable
                name = ".".join(path) if name in self.variables else name
                self.variables[name] = self._paths[path] = kind(value)

    def scoped(self) -> AbstractContextManager[object]:
        def enter(real: Any, args: Any, kwargs: Any, context: Any) -> Any:
            if context.module.scope is None:
                return real(*args, **kwargs)
            with scope_of(context.module).entered():
                return real(*args, **kwargs)

        return linen.intercept_methods(enter)

    def state(self) -> dict[Any, Any]:
        return traverse_util.unflatten_dict(self._paths or {})


def model_of(module: Any, seed: int) -> Model:
    if not isinstance(module, nnx.Module | linen.Module):
        raise CrosstrainError(
            f"call: it returned {type(module).__name__}, not an nnx.Module or a linen.Module"
        )
    return (Nnx if isinstance(module, nnx.Module) else Linen)(module, seed)


def _is_variable(x: object) -> bool:
    return isinstance(x, nnx.Variable)


def _in_scope(real: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(real)
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        with scope_of(module).entered():
            return real(module, *args, **kwargs)

    return call
