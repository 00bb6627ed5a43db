"""Use the port in this folder as its framework's user would. It runs with no crosstrain."""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

sys.path.insert(0, str(Path.cwd()))
import model as port
from test_model import flat, listed

INPUTS, SEEDS = listed("evaluation/input/"), 8


def held(model, name):
    for part in name.split("."):
        model = model[int(part)] if part.isdigit() else getattr(model, part)
    return model


def in_torch():
    import torch

    model, inputs = port.load().train(), list(map(torch.from_numpy, INPUTS))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sum(y.square().mean() for y in flat(model(*inputs))).backward()
    optimizer.step()
    torch.save(model.state_dict(), "state.pt")
    (again := type(model)()).load_state_dict(torch.load("state.pt"))
    outputs = [flat(each.eval()(*inputs))[0].detach() for each in (port.load(), model, again)]
    return outputs, [type(model)() for _ in range(SEEDS)], lambda x: x.detach().numpy()


def in_paddle():
    import paddle

    model, inputs = port.load(), list(map(paddle.to_tensor, INPUTS))
    model.train()
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    sum(y.square().mean() for y in flat(model(*inputs))).backward()
    optimizer.step()
    paddle.save(model.state_dict(), "state.pdparams")
    again = type(model)()
    assert again.set_state_dict(paddle.load("state.pdparams")) == ([], [])
    model.eval()
    again.eval()
    outputs = [flat(each(*inputs))[0].numpy() for each in (port.load(), model, again)]
    return outputs, [type(model)() for _ in range(SEEDS)], lambda x: x.numpy()


def in_keras():
    import keras

    model, inputs = port.load(), INPUTS if len(INPUTS) > 1 else INPUTS[0]
    targets = keras.tree.map_structure(np.zeros_like, model(inputs))
    model.compile(keras.optimizers.SGD(0.1), keras.tree.map_structure(lambda _: "mse", targets))
    model.fit(inputs, targets, verbose=0)
    model.save("saved.keras")
    models = port.load(), model, keras.saving.load_model("saved.keras")
    outputs = [flat(each.predict(inputs, verbose=0))[0] for each in models]
    new = [type(model)() for _ in range(SEEDS)]
    for each in new:
        each(inputs)
    return outputs, new, np.array


def in_flax():
    import jax
    from flax import nnx

    def loss(model):
        return sum((y**2).mean() for y in flat(model(*INPUTS)))

    @nnx.jit
    def step(model):
        moves = nnx.state(model, nnx.Param), nnx.grad(loss)(model)
        nnx.update(model, jax.tree.map(lambda w, g: w - 0.1 * g, *moves))

    (model := port.load()).train()
    step(model)
    model.eval()
    run = nnx.jit(lambda model: flat(model(*INPUTS))[0])
    outputs = [run(each) for each in (port.load(), model, nnx.merge(*nnx.split(model)))]
    return outputs, [type(model)(rngs=nnx.Rngs(n)) for n in range(SEEDS)], lambda x: x[...]


def check_starts(models, array):
    """The source was new when it was ported, so its weights are a draw of its initialisers."""
    for name, drawn in load_file(port.WEIGHTS).items():
        ours = np.array([array(held(each, name)) for each in models], float)
        error = 5 * max(ours.std(), drawn.std()) / np.sqrt(drawn.size) + 1e-6
        assert abs(ours.mean() - drawn.mean()) <= error, f"{name} starts with another mean"
        assert abs(ours.std() - drawn.std()) <= error, f"{name} starts with another spread"


(before, trained, restored), new, array = globals()[f"in_{sys.argv[1]}"]()
assert np.isfinite(np.array(trained)).all() and not np.array_equal(before, trained)
np.testing.assert_allclose(restored, trained, 1e-5, 1e-6)
check_starts(new, array)
